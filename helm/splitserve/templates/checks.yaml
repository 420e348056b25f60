{{- include "splitserve.restoreEmptyValues" . -}}
{{- /* What values.schema.json cannot say. */ -}}
{{- if not .Values.model }}
{{- fail "model is required. Add --set model=HUB_ID, or give a folder in the pods." }}
{{- end }}
{{- if and .Values.revision (hasPrefix "/" .Values.model) }}
{{- fail "revision is for hub ids, and model is a folder. Drop revision." }}
{{- end }}
{{- if and .Values.modelCache.existingClaim .Values.modelCache.size }}
{{- fail "modelCache.size makes a claim, and modelCache.existingClaim names one. Drop either." }}
{{- end }}
{{- if and (eq (toString .Values.router.flags.disagg) "always") (not .Values.prefill.replicas) }}
{{- fail "router.flags.disagg=always needs a prefill worker. Raise prefill.replicas." }}
{{- end }}
{{- if eq (int .Values.router.service.httpPort) (int .Values.router.service.grpcPort) }}
{{- fail "router.service.httpPort and router.service.grpcPort are equal. Change either." }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- if and .Values.router.allowAnonymous .Values.secrets.apiKey }}
{{- fail "router.allowAnonymous asks for no key, and secrets.apiKey gives one. Drop either." }}
{{- end }}
{{- if and .Values.router.allowAnonymous .Values.secrets.tenants }}
{{- fail "router.allowAnonymous asks for no key, and secrets.tenants gives some. Drop either." }}
{{- end }}
{{- if and .Values.diskCache.existingClaim (not .Values.diskCache.gb) }}
{{- fail "diskCache.existingClaim needs diskCache.gb, the room that the files may take." }}
{{- end }}
{{- if and .Values.keda.prometheus (not (or (include "splitserve.scalesToGoals" (list . "prefill")) (include "splitserve.scalesToGoals" (list . "decode")))) }}
{{- fail "keda.prometheus needs router.flags.first-token-limit or gap-limit, and the autoscaling of prefill or decode without metrics." }}
{{- end }}
{{- with .Values.kvEvents }}
{{- if and .port $.Values.networkPolicy.enabled (not .subscribers) }}
{{- fail "kvEvents.port publishes the tokens of prompts. List who may read them in kvEvents.subscribers." }}
{{- end }}
{{- if and .subscribers (not (and .port $.Values.networkPolicy.enabled)) }}
{{- fail "kvEvents.subscribers needs kvEvents.port and networkPolicy.enabled." }}
{{- end }}
{{- range $taken := list 9090 29500 50051 }}
{{- if and $.Values.kvEvents.port (le (int $.Values.kvEvents.port) $taken) (ge (include "splitserve.lastEventsPort" $ | int) $taken) }}
{{- fail (printf "kvEvents.port leads to port %d, which the workers use. Change it." $taken) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $role := list "router" "encode" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- range $key, $variables := dict "env" $.Values.env (printf "%s.env" $role) $own.env }}
{{- range $variables }}
{{- if regexMatch "^SPLITSERVE_((SERVICE_)?TLS_.*|GRPC_PORT|HTTP_PORT)$" (toString .name) }}
{{- fail (printf "%s sets %s, and the probes and Services need plain text on the usual ports. Drop it." $key .name) }}
{{- end }}
{{- if eq (toString .name) "SPLITSERVE_API_KEY" }}
{{- fail (printf "%s sets SPLITSERVE_API_KEY, which the chart sets too. Use secrets.apiKey." $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- if $own.autoscaling.enabled }}
{{- if not $own.replicas }}
{{- fail (printf "%s.autoscaling cannot start from no pod. Raise %[1]s.replicas." $role) }}
{{- end }}
{{- if lt (int $own.autoscaling.maxReplicas) (int $own.replicas) }}
{{- fail (printf "%s.autoscaling.maxReplicas is below %[1]s.replicas. Raise it to %d or more." $role (int $own.replicas)) }}
{{- end }}
{{- if gt (int $own.nodes) 1 }}
{{- fail (printf "%s.autoscaling cannot scale workers that span pods. Turn it off, or set %[1]s.nodes to 1." $role) }}
{{- end }}
{{- if include "splitserve.scalesToGoals" (list $ $role) }}
{{- if not $.Values.serviceMonitor.enabled }}
{{- fail (printf "%s.autoscaling follows the routers' metrics. Set serviceMonitor.enabled." $role) }}
{{- end }}
{{- if get $.Values.router.flags "more-models" }}
{{- fail (printf "router.flags.more-models gives a count for each model. Pick one in %s.autoscaling.metrics." $role) }}
{{- end }}
{{- else if and $own.gpus (not $own.autoscaling.metrics) }}
{{- fail (printf "CPU use says nothing of a GPU's load. Set router.flags.first-token-limit, or %s.autoscaling.metrics." $role) }}
{{- end }}
{{- if and (has $role (list "prefill" "decode")) (eq (toString (get $.Values.router.flags "switch-roles")) "always") }}
{{- fail (printf "router.flags.switch-roles=always is for a fixed number of workers. Drop it, or %s.autoscaling." $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $role := list "encode" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- $ranks := mul (int $own.tp) (int $own.pp) (int $own.dp) }}
{{- $nodes := int $own.nodes }}
{{- if gt $nodes $ranks }}
{{- fail (printf "%s.nodes is %d, and tp x pp x dp is only %d. Lower it, or raise %[1]s.tp or %[1]s.pp." $role $nodes $ranks) }}
{{- end }}
{{- $ranksInPod := div (sub (add $ranks $nodes) 1) $nodes }}
{{- if and $own.gpus (lt (int $own.gpus) $ranksInPod) }}
{{- fail (printf "%s.gpus is %d, and a pod has %d ranks. Raise it to %[3]d, or raise %[1]s.nodes." $role (int $own.gpus) $ranksInPod) }}
{{- end }}
{{- range $own.resources }}
{{- if and (kindIs "map" .) (hasKey . "nvidia.com/gpu") }}
{{- fail (printf "%s.resources asks for nvidia.com/gpu. Set %[1]s.gpus instead, which also picks the CUDA image." $role) }}
{{- end }}
{{- end }}
{{- if and $.Values.kvEvents.port (hasKey $own.flags "kv-events-port") }}
{{- fail (printf "kvEvents.port sets %s.flags.kv-events-port. Drop either." $role) }}
{{- end }}
{{- if and $.Values.diskCache.gb (pick $own.flags "disk-cache" "disk-cache-gb") }}
{{- fail (printf "diskCache.gb sets %s.flags.disk-cache and disk-cache-gb. Drop either." $role) }}
{{- end }}
{{- if and $own.flags.ep (eq (int $own.dp) 1) }}
{{- fail (printf "%s.flags.ep deals the experts out to replicas. Raise %[1]s.dp." $role) }}
{{- end }}
{{- end }}
