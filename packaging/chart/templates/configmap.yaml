apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
{{- /* As JSON, since Helm trims the end of a file, and with it a block scalar's last newline. */}}
data: {{ include "stockade.files" . }}
