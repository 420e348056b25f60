{{- include "splitserve.restoreEmptyValues" . -}}
{{- define "splitserve.routerContainer" -}}
{{- $name := include "splitserve.name" . -}}
name: router
image: {{ include "splitserve.image" (list . "router") | toJson }}
resources: {{ toJson .Values.router.resources }}
args:
  - router
  {{- range $role := include "splitserve.workerRoles" . | splitList " " }}
  - --{{ $role }}-workers=dns:///{{ $name }}-{{ $role }}:50051
  {{- end }}
  {{- /* Probes come to the pod's address, of either family, and port-forward to its loopback. */}}
  {{- $flags := merge (dict) .Values.router.flags (dict "host" "::") }}
  {{- if .Values.secrets.tenants }}{{ $_ := set $flags "tenants" "/tenants/tenants.toml" }}{{ end }}
  {{- include "splitserve.arguments" (list . $flags) | nindent 2 }}
env:
  {{- $secrets := dict "hubToken" "HF_TOKEN" "serviceToken" "SPLITSERVE_SERVICE_TOKEN" "apiKey" "SPLITSERVE_API_KEY" "adminKey" "SPLITSERVE_ADMIN_KEY" "responseStore" "SPLITSERVE_RESPONSE_STORE" }}
  {{- include "splitserve.secretVariables" (list . $secrets) | nindent 2 }}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 50051}
# New connections come until every proxy has heard that the pod is going.
lifecycle:
  preStop:
    sleep: {seconds: 10}
{{- $alive := dict "httpGet" (dict "port" "http" "path" "/livez") }}
{{- $ready := dict "httpGet" (dict "port" "http" "path" "/health") }}
{{ include "splitserve.probes" (list . (dict "alive" $alive "ready" $ready)) }}
{{- end -}}

{{- $name := printf "%s-router" (include "splitserve.name" .) }}
{{- $own := .Values.router }}
{{- $selector := merge (dict "app.kubernetes.io/component" "router") (include "splitserve.selector" . | fromYaml) }}
{{- $container := include "splitserve.routerContainer" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" . | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # It is ready only once a decode worker is.
  progressDeadlineSeconds: {{ add (int .Values.startupSeconds) 600 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    {{- include "splitserve.pod" (dict "root" . "role" "router" "container" $container "labels" $selector) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "splitserve.name" . }}
  labels:
    {{- include "splitserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: router
  {{- with $own.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $own.service.type }}
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ int $own.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ int $own.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
