{{/* Names, labels, and the numbers that several objects share. */}}

{{/* A StatefulSet's name has to leave room for a revision hash in a label of 63 characters. */}}
{{- define "stockade.name" -}}
{{- $name := ternary .Release.Name (printf "%s-stockade" .Release.Name) (contains "stockade" .Release.Name) -}}
{{- if gt (len $name) 52 }}{{ fail (printf "the name %s is over 52 characters: shorten the release's" $name) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "stockade.selector" -}}
app.kubernetes.io/name: stockade
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "stockade.metadata" -}}
name: {{ include "stockade.name" . | quote }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "stockade.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "stockade.image" -}}
{{- .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end -}}
{{- end }}

{{/* How many replicas both ranges of uids have room for. */}}
{{- define "stockade.maxReplicas" -}}
{{- min (div .Values.uids.count .Values.uids.perReplica) (div .Values.imageUids.count .Values.imageUids.perReplica) -}}
{{- end }}

{{- define "stockade.seconds" -}}
{{- mul (regexFind "[0-9]+" . | atoi) (get (dict "s" 1 "m" 60 "h" 3600) (regexFind "[smh]" .)) -}}
{{- end }}

{{/* The last 15 seconds are for the audit log's reader and the exit, as in the systemd unit. */}}
{{- define "stockade.graceSeconds" -}}
{{- $drain := include "stockade.seconds" .Values.config.host.drain_timeout -}}
{{- $save := include "stockade.seconds" .Values.config.host.save_timeout -}}
{{- add .Values.preStopSeconds $drain $save 15 -}}
{{- end }}
