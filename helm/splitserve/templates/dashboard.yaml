{{- if .Values.dashboard.enabled }}
{{- $name := include "splitserve.name" . }}
{{- $dashboard := .Files.Get "files/dashboard.json" | fromJson }}
{{- /* Grafana needs an id and a title of its own for each release's copy. */}}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- $_ := set $dashboard "uid" (printf "splitserve-%s" (sha256sum $release | trunc 16)) }}
{{- $_ = set $dashboard "title" (printf "splitserve (%s)" $release) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (include "splitserve.labels" . | fromYaml) (.Values.dashboard.labels | default dict) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  {{ $dashboard.uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
