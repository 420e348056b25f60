{{- include "splitserve.restoreEmptyValues" . -}}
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
    # Each router would otherwise repeat the metrics of every worker.
    - port: http
      path: /metrics
      params: {workers: ["false"]}
      {{- if .Values.secrets.tenants }}
      authorization: {credentials: {{ include "splitserve.secretRef" (list . "apiKey") }}}
      {{- end }}
    - {port: metrics, path: /metrics}
{{- end }}
