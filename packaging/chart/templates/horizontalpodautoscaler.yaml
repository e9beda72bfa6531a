{{- if .Values.autoscaling.enabled -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "stockade.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ include "stockade.name" . | quote }}
  minReplicas: {{ int64 .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int64 .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: stockade_utilization}
        target: {type: AverageValue, averageValue: {{ mul .Values.autoscaling.targetPercent 10 }}m}
  behavior:
    # One pod drains at a time, so that sandboxes move to pods that stay. Kubernetes allows no period over 1800.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: {{ min (include "stockade.graceSeconds" .) 1800 }}}
{{- end }}
