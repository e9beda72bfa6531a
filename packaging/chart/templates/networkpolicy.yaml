{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stockade.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7878}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    - ports: [{port: 7879}]
      from:
        - podSelector:
            matchLabels:
              {{- include "stockade.selector" . | nindent 14 }}
{{- end }}
