{{- include "splitserve.restoreEmptyValues" . -}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "splitserve.name" . }}-workers
  labels: {{- include "splitserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "splitserve.selector" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [encode, prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    # On every port, because UCX and the ranks pick theirs at start.
    - from:
        - podSelector:
            matchLabels: {{- include "splitserve.selector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [router, encode, prefill, decode]}
    {{- if .Values.serviceMonitor.enabled }}
    - from:
        - namespaceSelector: {}
      ports:
        - port: 9090
    {{- end }}
    {{- with .Values.kvEvents.port }}
    - from: {{- toYaml $.Values.kvEvents.subscribers | nindent 8 }}
      ports:
        - port: {{ int . }}
          endPort: {{ include "splitserve.lastEventsPort" $ }}
        - port: 9090
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "splitserve.name" . }}-router
  labels: {{- include "splitserve.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "splitserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        - port: 50051
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              {{- include "splitserve.selector" $ | nindent 14 }}
              app.kubernetes.io/component: test
      {{- end }}
{{- end }}
