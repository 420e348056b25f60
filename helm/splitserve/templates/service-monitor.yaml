{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "splitserve.name" . }}
  labels: {{- merge (include "splitserve.labels" . | fromYaml) (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "splitserve.selector" . | nindent 6 }}
  targetLabels: [app.kubernetes.io/component]
  endpoints:
    - {port: http, path: /metrics}
    - {port: metrics, path: /metrics}
{{- end }}
