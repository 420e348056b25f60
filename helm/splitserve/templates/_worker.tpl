{{/* Each data-parallel replica of a worker publishes on the next port. */}}
{{- define "splitserve.lastEventsPort" -}}
{{- add (int .Values.kvEvents.port) (max (int .Values.prefill.dp) (int .Values.decode.dp)) -1 -}}
{{- end -}}

{{/* A worker's container. Takes `root`, `role` and `node`, which of the worker's pods it is in. */}}
{{- define "splitserve.workerContainer" -}}
{{- $root := .root -}}
{{- $own := get $root.Values .role -}}
{{- $name := printf "%s-%s" (include "splitserve.name" $root) .role -}}
{{- $resources := deepCopy $own.resources -}}
{{- if $own.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int $own.gpus))) -}}
{{- end -}}
{{- $device := empty $own.gpus | ternary "cpu" "cuda" -}}
{{- $flags := deepCopy $own.flags -}}
{{- $publishes := and $root.Values.kvEvents.port (not .node) (ne .role "encode") -}}
{{- /* llm-d reads a worker's metrics as well as its events. */ -}}
{{- $isScraped := or $publishes (and $root.Values.serviceMonitor.enabled (not .node)) -}}
{{- if $isScraped -}}
{{- /* Under the name that the routers give the model. */ -}}
{{- $flags = merge $flags (dict "metrics-port" 9090) (pick $root.Values.router.flags "served-model-name") -}}
{{- end -}}
{{- if and $root.Values.diskCache.gb (ne .role "encode") -}}
{{- $flags = merge $flags (dict "disk-cache" "/disk-cache" "disk-cache-gb" (int $root.Values.diskCache.gb)) -}}
{{- end -}}
{{- if $publishes -}}
{{- $_ := set $flags "kv-events-port" (int $root.Values.kvEvents.port) -}}
{{- end -}}
name: {{ .role }}
image: {{ include "splitserve.image" (list $root $device) | toJson }}
resources: {{ toJson $resources }}
args:
  - {{ .role }}
  - --host=$(POD_IP)
  - --device={{ $device }}
  - --tp={{ int $own.tp }}
  - --pp={{ int $own.pp }}
  - --dp={{ int $own.dp }}
  - --join-timeout={{ int $root.Values.startupSeconds }}
  {{- if gt (int $own.nodes) 1 }}
  - --nnodes={{ int $own.nodes }}
  - --node-rank={{ .node }}
  - --leader=$(LEADER):29500
  {{- end }}
  {{- include "splitserve.arguments" (list $root $flags) | nindent 2 }}
env:
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- if .node }}
  - name: WORKER_INDEX
    valueFrom:
      fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
  - name: LEADER
    value: {{ $name }}-node0-$(WORKER_INDEX).{{ $name }}-nodes
  {{- else if gt (int $own.nodes) 1 }}
  # Not its name, for which DNS may still give the address of the pod that it replaced.
  - name: LEADER
    value: $(POD_IP)
  {{- end }}
  {{- $secrets := dict "hubToken" "HF_TOKEN" "serviceToken" "SPLITSERVE_SERVICE_TOKEN" }}
  {{- include "splitserve.secretVariables" (list $root $secrets) | nindent 2 }}
{{- if .node }}
{{- /* Node 0 serves only while every rank is well, so its port tells how the whole worker is. */}}
{{- $connect := "import os, socket; socket.create_connection((os.environ['LEADER'], 50051), 4)" }}
{{- $leader := dict "exec" (dict "command" (list "python" "-c" $connect)) }}
{{ include "splitserve.probes" (list $root (dict "alive" $leader "ready" $leader)) }}
{{- else }}
ports:
  - {name: grpc, containerPort: 50051}
  {{- if $isScraped }}
  - {name: metrics, containerPort: 9090}
  {{- end }}
  {{- if $publishes }}
  - {name: kv-events, containerPort: {{ int $root.Values.kvEvents.port }}}
  {{- end }}
{{- $alive := dict "grpc" (dict "port" 50051) }}
{{- $ready := dict "grpc" (dict "port" 50051 "service" "ready") }}
{{ include "splitserve.probes" (list $root (dict "alive" $alive "ready" $ready)) }}
{{- end }}
{{- end -}}
