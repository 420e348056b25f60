{{- include "splitserve.restoreEmptyValues" . -}}
{{- range $role := list "router" "encode" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- if $own.autoscaling.enabled }}
{{- $name := printf "%s-%s" (include "splitserve.name" $) $role }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $own.replicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    {{- with $own.autoscaling.metrics }}
    {{- toYaml . | nindent 4 }}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
    {{- end }}
  behavior:
    # One at a time, so that requests are not handed to a pod that is about to go too.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: {{ min (int $.Values.drainSeconds) 1800 }}}
{{- end }}
{{- end }}
