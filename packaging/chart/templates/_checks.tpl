{{/* Refuses the bad values that values.schema.json cannot see, or cannot explain. */}}

{{- define "stockade.check" -}}
{{- $_ := required "image.repository is required: build packaging/Containerfile and push it" .Values.image.repository -}}
{{- $_ = required "image.tag or image.digest is required" (or .Values.image.tag .Values.image.digest) -}}
{{- $_ = required "secret.name is required: name a Secret that has the key cluster-secret" .Values.secret.name -}}
{{- include "stockade.checkConfig" .Values -}}
{{- include "stockade.checkUids" . -}}
{{- range .Values.env -}}
  {{- if and .value (has .name (list "STOCKADE_API_KEY" "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN")) -}}
    {{- fail (printf "env: %s is a secret, so give it with valueFrom" .name) -}}
  {{- end -}}
  {{- if regexMatch "^(POD_NAME|POD_IP|MAX_REPLICAS|FIRST_(IMAGE_)?UID|(IMAGE_)?UIDS)$" .name -}}
    {{- fail (printf "env: %s is set by the chart" .name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "stockade.checkConfig" -}}
{{- $config := .config -}}
{{- $_ := required "config.cluster.database is required" $config.cluster.database -}}
{{- $_ = required "config.storage.url is required" $config.storage.url -}}
{{- if regexMatch "://[^/@:]*:[^@]*@|[?& ]password=" $config.cluster.database -}}
  {{- fail "config.cluster.database has a password: put it in the Secret, and set config.cluster.password_file" -}}
{{- end -}}
{{- range concat (keys (pick $config "listen" "state_dir")) (keys (pick $config.cluster "peer_listen" "advertise")) -}}
  {{- fail (printf "config: %s is set by the chart" .) -}}
{{- end -}}
{{- if eq (empty $config.tenants) (empty .secret.apiKey) -}}
  {{- fail "set exactly one of config.tenants and secret.apiKey" -}}
{{- end -}}
{{- range $name, $tenant := $config.tenants -}}
  {{- range $tenant.policies -}}
    {{- if and (contains "." .) (not (contains "/" .)) (not (hasKey ($.policies | default dict) .)) -}}
      {{- fail (printf "config.tenants.%s names %s, which is not in policies" $name .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "stockade.checkUids" -}}
{{- $key := "replicas" }}{{ $most := int64 .Values.replicas -}}
{{- with .Values.autoscaling }}{{ if .enabled -}}
  {{- $key = "autoscaling.maxReplicas" }}{{ $most = int64 .maxReplicas -}}
  {{- if gt (int64 .minReplicas) $most }}{{ fail "autoscaling.minReplicas is above maxReplicas" }}{{ end -}}
{{- end }}{{ end -}}
{{- range $name, $range := pick .Values "uids" "imageUids" -}}
  {{- $room := div $range.count $range.perReplica -}}
  {{- if gt $most $room -}}
    {{- fail (printf "%s is %d, but %s has room for %d: lower its perReplica" $key $most $name $room) -}}
  {{- end -}}
  {{- if gt (add $range.first $range.count) 4294967295 }}{{ fail (printf "%s does not fit in 32 bits" $name) }}{{ end -}}
{{- end -}}
{{- $a := .Values.uids }}{{ $b := .Values.imageUids -}}
{{- if lt (max $a.first $b.first) (min (add $a.first $a.count) (add $b.first $b.count)) -}}
  {{- fail "uids and imageUids overlap" -}}
{{- end -}}
{{- end }}
