{{/* A value as an argument. The kubelet would expand $(NAME), and reads $$ as $. */}}
{{- define "splitserve.text" -}}
{{- if kindIs "string" . }}{{ replace "$" "$$" . }}{{ else }}{{ toJson . }}{{ end -}}
{{- end -}}

{{/* The arguments that every service ends with. Takes the root and the service's flags. */}}
{{- define "splitserve.arguments" -}}
{{- $values := (first .).Values -}}
- --drain-timeout={{ int $values.drainSeconds }}
{{- with $values.revision }}
- {{ printf "--revision=%s" (include "splitserve.text" .) | toJson }}
{{- end }}
{{- range $name, $value := last . }}
{{- if eq $name "lora" }}
{{- range $value }}
- {{ printf "--lora=%s" (include "splitserve.text" .) | toJson }}
{{- end }}
{{- else if eq $name "lora-target-modules" }}
- {{ printf "--%s=%s" $name (include "splitserve.text" (join "," $value)) | toJson }}
{{- else if not (kindIs "bool" $value) }}
- {{ printf "--%s=%s" $name (include "splitserve.text" $value) | toJson }}
{{- else if $value }}
- --{{ $name }}
{{- end }}
{{- end }}
- --
- {{ include "splitserve.text" $values.model | toJson }}
{{- end -}}

{{- define "splitserve.podDefaults" -}}
# Kubernetes would turn a Service called splitserve-http into SPLITSERVE_HTTP_PORT=tcp://...
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "splitserve.containerDefaults" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
# The last line of the log says why a process stopped.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
{{- end -}}

{{/*
The pod template of a service. Takes `root`, `role`, the `container` as far as it is the role's own,
and the `labels` that select the pod.
*/}}
{{- define "splitserve.pod" -}}
{{- $values := .root.Values -}}
{{- $own := get $values .role -}}

{{- $cache := dict "name" "cache" "emptyDir" dict -}}
{{- if or $values.modelCache.existingClaim $values.modelCache.size -}}
{{- $claim := $values.modelCache.existingClaim | default (include "splitserve.name" .root) -}}
{{- $cache = dict "name" "cache" "persistentVolumeClaim" (dict "claimName" $claim) -}}
{{- end -}}
{{- $volumes := list $cache (dict "name" "tmp" "emptyDir" dict) -}}
{{- $mounts := list (dict "name" "cache" "mountPath" "/cache") (dict "name" "tmp" "mountPath" "/tmp") -}}
{{- with $own.shmSize -}}
{{- $volumes = append $volumes (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" .)) -}}
{{- $mounts = append $mounts (dict "name" "shm" "mountPath" "/dev/shm") -}}
{{- end -}}
{{- if and $values.diskCache.gb (has .role (list "prefill" "decode")) -}}
{{- $claim := $values.diskCache.existingClaim | default (printf "%s-kv" (include "splitserve.name" .root)) -}}
{{- $volumes = append $volumes (dict "name" "disk-cache" "persistentVolumeClaim" (dict "claimName" $claim)) -}}
{{- $mounts = append $mounts (dict "name" "disk-cache" "mountPath" "/disk-cache") -}}
{{- end -}}
{{- if and $values.secrets.tenants (eq .role "router") -}}
{{- /* The whole volume and not a subPath, which the kubelet would never update. */ -}}
{{- $ref := include "splitserve.secretRef" (list .root "tenants") | fromJson -}}
{{- $secret := dict "secretName" $ref.name "defaultMode" 288 "items" (list (dict "key" $ref.key "path" "tenants.toml")) -}}
{{- $volumes = append $volumes (dict "name" "tenants" "secret" $secret) -}}
{{- $mounts = append $mounts (dict "name" "tenants" "mountPath" "/tenants" "readOnly" true) -}}
{{- end -}}

{{- $container := mergeOverwrite (include "splitserve.containerDefaults" .root | fromYaml) .container -}}
{{- $_ := mergeOverwrite $container.securityContext (deepCopy $own.securityContext) -}}
{{- $resources := $container.resources -}}
{{- $stated := merge (dict) ($resources.requests | default dict) ($resources.limits | default dict) -}}
{{- if and (hasKey $cache "emptyDir") (not (hasKey $stated "ephemeral-storage")) -}}
{{- /* Or the pod could go to a node without room, and be the first that it evicts. */ -}}
{{- $getsWeights := and (ne .role "router") (not (regexMatch "^/|://" $values.model)) -}}
{{- with $getsWeights | ternary $values.modelCache.ephemeralSize "256Mi" -}}
{{- $_ = merge $resources (dict "requests" (dict "ephemeral-storage" .)) -}}
{{- end -}}
{{- end -}}
{{- $_ = set $container "env" (concat $container.env $values.env $own.env) -}}
{{- $_ = set $container "volumeMounts" (concat $mounts $values.volumeMounts) -}}

{{- $spec := include "splitserve.podDefaults" .root | fromYaml -}}
{{- $_ = set $spec "containers" (list $container) -}}
{{- $_ = set $spec "volumes" (concat $volumes $values.volumes) -}}
{{- /* Beyond the drain: the router's pause before it, and the time to exit. */ -}}
{{- $_ = set $spec "terminationGracePeriodSeconds" (add (int $values.drainSeconds) 20) -}}

{{- $labels := merge (dict) .labels (include "splitserve.labels" .root | fromYaml) $own.podLabels -}}
{{- /* A pod reads its other secrets once, so a change of one must replace it. */ -}}
{{- $read := eq .role "router" | ternary (omit $values.secrets "tenants") (pick $values.secrets "serviceToken" "hubToken") -}}
{{- $annotations := dict "checksum/secrets" (toJson $read | sha256sum) -}}
metadata:
  labels: {{- toYaml $labels | nindent 4 }}
  annotations: {{- merge $annotations $own.podAnnotations | toYaml | nindent 4 }}
spec: {{- mergeOverwrite $spec (deepCopy $own.podSpec) | toYaml | nindent 2 }}
{{- end -}}

{{/* Takes the root, and the handlers by `alive` and `ready`. */}}
{{- define "splitserve.probes" -}}
{{- $tries := div (add (int (first .).Values.startupSeconds) 4) 5 -}}
{{- $handlers := last . -}}
startupProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" $tries) $handlers.alive | toJson }}
readinessProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" 2) $handlers.ready | toJson }}
livenessProbe: {{ merge (dict "periodSeconds" 10 "timeoutSeconds" 10 "failureThreshold" 6) $handlers.alive | toJson }}
{{- end -}}
