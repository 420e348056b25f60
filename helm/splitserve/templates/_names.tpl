{{/*
What every name starts with. A Service's name starts with a letter and has no dot, and a
StatefulSet's has at most 52 characters. A hash keeps releases apart that had to be changed.
*/}}
{{- define "splitserve.name" -}}
{{- $name := .Release.Name -}}
{{- if not (contains "splitserve" $name) }}{{ $name = printf "%s-splitserve" $name }}{{ end -}}
{{- if regexMatch "^[a-z][a-z0-9-]{0,35}$" $name -}}
{{- $name -}}
{{- else -}}
{{- $start := regexReplaceAll "^[^a-z]+" $name "" | replace "." "-" | trunc 27 -}}
{{- printf "%s-%s" $start (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- end -}}

{{- define "splitserve.selector" -}}
app.kubernetes.io/name: splitserve
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "splitserve.labels" -}}
{{ include "splitserve.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ quote .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end -}}

{{/* Takes the root and the variant: router, cpu or cuda. */}}
{{- define "splitserve.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- printf "%s:%s-%s" $image.repository ($image.version | default $root.Chart.AppVersion) (last .) -}}
{{- end -}}

{{/* The worker roles that have replicas, separated by spaces. */}}
{{- define "splitserve.workerRoles" -}}
{{- if (.Values.encode | default dict).replicas }}encode {{ end }}{{ if .Values.prefill.replicas }}prefill {{ end }}decode
{{- end -}}
