apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ int64 .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "stockade.selector" . | nindent 6 }}
