{{- include "splitserve.restoreEmptyValues" . -}}
{{- /*
A worker of one pod comes from a Deployment. For workers that span pods there is a StatefulSet for
each node, and worker i is pod i of them all. So an upgrade replaces the pods of one worker together.
*/ -}}
{{- range $role := include "splitserve.workerRoles" . | splitList " " }}
{{- $own := get $.Values $role }}
{{- $name := printf "%s-%s" (include "splitserve.name" $) $role }}
{{- $spansPods := gt (int $own.nodes) 1 }}
{{- $ofRole := merge (dict "app.kubernetes.io/component" $role) (include "splitserve.selector" $ | fromYaml) }}
{{- range $node := until (int $own.nodes) }}
{{- $selector := merge (dict "splitserve/node" (toString $node) "splitserve/spans-pods" (toString $spansPods)) $ofRole }}
{{- $container := include "splitserve.workerContainer" (dict "root" $ "role" $role "node" $node) | fromYaml }}
---
apiVersion: apps/v1
kind: {{ $spansPods | ternary "StatefulSet" "Deployment" }}
metadata:
  name: {{ $spansPods | ternary (printf "%s-node%d" $name $node) $name }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # The routers must have found a new worker before the next old one goes, and DNS caches for 30 s.
  minReadySeconds: 35
  {{- if $spansPods }}
  serviceName: {{ $name }}-nodes
  # Workers load side by side. Under this policy, Kubernetes may not wait for minReadySeconds.
  podManagementPolicy: Parallel
  {{- else }}
  progressDeadlineSeconds: {{ add (int $.Values.startupSeconds) 600 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $own.surge | ternary 1 0 }}
      maxUnavailable: {{ $own.surge | ternary 0 1 }}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    {{- include "splitserve.pod" (dict "root" $ "role" $role "container" $container "labels" $selector) | nindent 4 }}
{{- end }}
---
# The routers find the ready workers here.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "splitserve.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  clusterIP: None
  selector: {{- merge (dict "splitserve/node" "0") $ofRole | toYaml | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    {{- if $.Values.serviceMonitor.enabled }}
    - {name: metrics, port: 9090, targetPort: metrics}
    {{- end }}
{{- if $spansPods }}
---
# The pods of a worker find each other here, before they are ready and while they drain.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- toYaml $ofRole | nindent 4 }}
  ports:
    - {name: rendezvous, port: 29500}
{{- end }}
{{- end }}
