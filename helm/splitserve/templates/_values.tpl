{{/* Helm drops a key with nothing under it, as when its lines are commented out. This restores it. */}}
{{- define "splitserve.restoreEmptyValues" -}}
{{- $empty := dict "secrets" dict "kvEvents" dict "diskCache" dict "keda" dict "env" list "volumes" list "volumeMounts" list -}}
{{- $_ := merge .Values $empty (dict "encode" (dict "replicas" 0 "autoscaling" dict)) -}}
{{- range $role := list "router" "encode" "prefill" "decode" -}}
{{- $empty = dict "flags" dict "resources" dict "env" list "podLabels" dict "podAnnotations" dict "podSpec" dict "securityContext" dict -}}
{{- $_ = merge (get $.Values $role) $empty -}}
{{- end -}}
{{- end -}}

{{/* Whether a role scales to the routers' count. Takes the root and the role. */}}
{{- define "splitserve.scalesToGoals" -}}
{{- $values := (first .).Values -}}
{{- $own := (get $values (last .)).autoscaling -}}
{{- $hasGoals := pick $values.router.flags "first-token-limit" "gap-limit" -}}
{{- if and $own.enabled $hasGoals (not $own.metrics) (has (last .) (list "prefill" "decode")) }}true{{ end -}}
{{- end -}}
