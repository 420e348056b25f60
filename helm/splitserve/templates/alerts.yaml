{{- if .Values.alerts.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "alerts.enabled needs serviceMonitor.enabled, by whose labels the rules find this release." }}
{{- end }}
{{- $name := include "splitserve.name" . }}
{{- $ours := printf "namespace=%q, service=~\"%s(-encode|-prefill|-decode)?\"" .Release.Namespace $name }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (include "splitserve.labels" . | fromYaml) (.Values.alerts.labels | default dict) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace "namespace=~\".*\"" $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
