apiVersion: v1
kind: Service
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "stockade.selector" . | nindent 4 }}
  ports:
    - {name: api, port: {{ int64 .Values.service.port }}, targetPort: api}
