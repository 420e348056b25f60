{{- include "splitserve.restoreEmptyValues" . -}}
{{- $release := include "splitserve.name" . }}
{{- range $role := list "router" "encode" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- if $own.autoscaling.enabled }}
{{- $name := printf "%s-%s" $release $role }}
{{- $toGoals := include "splitserve.scalesToGoals" (list $ $role) }}
{{- /* Once in a drain's time, so that requests are not handed to a pod that is about to go too. */}}
{{- $period := min (int $.Values.drainSeconds) 1800 }}
{{- $down := dict "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" $period)) }}
{{- if $toGoals }}
{{- /* The routers' count has already waited, and the pods that stay have room for the load. */}}
{{- $quarter := dict "type" "Percent" "value" 25 "periodSeconds" $period }}
{{- $down = dict "policies" (list $quarter) "stabilizationWindowSeconds" 0 }}
{{- end }}
{{- $withKeda := and $toGoals $.Values.keda.prometheus }}
---
apiVersion: {{ empty $withKeda | ternary "autoscaling/v2" "keda.sh/v1alpha1" }}
kind: {{ empty $withKeda | ternary "HorizontalPodAutoscaler" "ScaledObject" }}
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  {{- if $withKeda }}
  minReplicaCount: {{ int $own.replicas }}
  maxReplicaCount: {{ int $own.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {scaleDown: {{ toJson $down }}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ toJson $.Values.keda.prometheus }}
        query: {{ printf "max(splitserve_desired_workers{namespace=%q, service=%q, role=%q})" $.Release.Namespace $release $role | toJson }}
        threshold: "1"
        # Or a scrape that fails would count as no load.
        ignoreNullValues: "false"
  {{- else }}
  minReplicas: {{ int $own.replicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    {{- if $toGoals }}
    - type: External
      external:
        metric:
          name: splitserve_desired_workers
          selector:
            matchLabels: {service: {{ $release }}, role: {{ $role }}}
        target: {type: AverageValue, averageValue: "1"}
    {{- else if $own.autoscaling.metrics }}
    {{- toYaml $own.autoscaling.metrics | nindent 4 }}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
    {{- end }}
  behavior: {scaleDown: {{ toJson $down }}}
  {{- end }}
{{- end }}
{{- end }}
