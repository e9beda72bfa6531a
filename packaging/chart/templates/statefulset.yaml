{{- include "stockade.check" . -}}
{{- $image := include "stockade.image" .Values.image -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.config.tls) -}}
# A StatefulSet for its ordinals, from which the uids come. The pods keep nothing.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "stockade.name" . | quote }}
  podManagementPolicy: Parallel
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int64 .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "stockade.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "stockade.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- $checksum := dict "checksum/config" (include "stockade.files" . | sha256sum) }}
        {{- merge $checksum (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "stockade.graceSeconds" . }}
      {{- range $key, $value := pick .Values "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ toJson . }}
        {{- end }}
      {{- end }}
      initContainers:
        # Every user can write to an emptyDir, and Stockade trusts no such folder with its state or its cache.
        - name: folders
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          workingDir: /scratch
          command: [/bin/sh, -ec, "mkdir -p -m 755 lib cache; mkdir -p -m 700 run; mkdir -p -m 1777 tmp"]
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
      containers:
        - name: stockade
          image: {{ toJson $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- /* The kubelet expands $(NAME) in a command and its arguments, and turns $$ into $. */}}
          command:
            - /bin/sh
            - -c
            - |
              {{- .Files.Get "files/start.sh" | trim | replace "$" "$$" | nindent 14 }}
            - start
          {{- with .Values.extraArgs }}
          args: {{ toJson . | replace "$" "$$" }}
          {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: MAX_REPLICAS, value: "{{ include "stockade.maxReplicas" . }}"}
            - {name: FIRST_UID, value: "{{ int64 .Values.uids.first }}"}
            - {name: UIDS, value: "{{ int64 .Values.uids.perReplica }}"}
            - {name: FIRST_IMAGE_UID, value: "{{ int64 .Values.imageUids.first }}"}
            - {name: IMAGE_UIDS, value: "{{ int64 .Values.imageUids.perReplica }}"}
            {{- with .Values.secret.apiKey }}
            - name: STOCKADE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ toJson $.Values.secret.name }}, key: {{ toJson . }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7878}
            - {name: peer, containerPort: 7879}
          # No probe or hook runs a command, which would be a second process in the container's cgroup.
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            preStop:
              sleep: {seconds: {{ int64 .Values.preStopSeconds }}}
          resources: {{ toJson .Values.resources }}
          # No runAsUser: with it, only root could read a token that a cloud's workload identity projects.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/stockade, readOnly: true}
            - {name: secret, mountPath: /run/secrets/stockade, readOnly: true}
            - {name: scratch, subPath: lib, mountPath: /var/lib/stockade}
            - {name: scratch, subPath: cache, mountPath: /var/cache/stockade}
            - {name: scratch, subPath: run, mountPath: /run/stockade}
            - {name: scratch, subPath: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ include "stockade.name" . | quote }}}
        - name: secret
          # 0400
          secret: {secretName: {{ toJson .Values.secret.name }}, defaultMode: 256}
        - name: scratch
          emptyDir: {{ .Values.scratch | default dict | toJson }}
