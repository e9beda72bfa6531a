{{/* The files in /etc/stockade. */}}

{{/*
A table as TOML, with a dotted key on each line. Helm's toToml can write a whole number as a float. JSON's strings,
numbers and arrays are TOML's too, except that TOML wants DEL escaped.
*/}}
{{- define "stockade.toml" -}}
{{- range $key, $value := .table -}}
  {{- $path := print $.prefix (ternary $key (toJson $key) (regexMatch "^[A-Za-z0-9_-]+$" $key)) -}}
  {{- if and (kindIs "map" $value) $value -}}
    {{- include "stockade.toml" (dict "table" $value "prefix" (print $path ".")) -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- printf "%s = %s\n" $path (toJson $value) | replace "\x7f" "\\u007f" -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A pod's address family is known only when it starts, so there is a config for each. */}}
{{- define "stockade.files" -}}
{{- $files := deepCopy (.Values.policies | default dict) -}}
{{- range $file, $any := dict "config.toml" "0.0.0.0" "config-ipv6.toml" "[::]" -}}
  {{- if hasKey $files $file }}{{ fail (printf "policies: %s is the name of the service's config" $file) }}{{ end -}}
  {{- $config := deepCopy $.Values.config -}}
  {{- $_ := set $config "listen" (print $any ":7878") -}}
  {{- $_ = set $config "state_dir" "/var/lib/stockade/state" -}}
  {{- $_ = set $config.cluster "peer_listen" (print $any ":7879") -}}
  {{- $_ = set $files $file (include "stockade.toml" (dict "table" $config "prefix" "")) -}}
{{- end -}}
{{- toJson $files -}}
{{- end }}
