{{- range $role := printf "router %s" (include "splitserve.workerRoles" .) | splitList " " }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "splitserve.name" $ }}-{{ $role }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  # Or a worker that cannot start, or has already lost a pod, would block its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "splitserve.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
