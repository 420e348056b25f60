{{- include "splitserve.restoreEmptyValues" . -}}
{{- $name := include "splitserve.name" . }}
{{- $data := dict }}
{{- range $key, $given := .Values.secrets }}
{{- if and $given (kindIs "string" $given) }}{{ $_ := set $data $key (b64enc $given) }}{{ end }}
{{- end }}

{{- range $key, $secret := include "splitserve.generatedSecrets" . | fromYaml }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace $secret | dig "data" $key "" }}
{{- if and (eq $key "serviceToken") (not $kept) }}
{{- /* Old and new pods talk during an upgrade, so a token in use stays, and where the old read it. */}}
{{- $kept = lookup "v1" "Secret" $.Release.Namespace $name | dig "data" $key "" }}
{{- with $kept }}{{ $_ := set $data $key . }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
{{- /* With a cluster to ask, even a list of nothing has a kind. */}}
{{- if not (or $kept (lookup "v1" "Secret" $.Release.Namespace "")) }}
# Rendered without a cluster, so the next render has another value, which the cluster must refuse:
# running pods would still have this one. To apply renders repeatedly, set secrets.{{ $key }}.
immutable: true
{{- end }}
data:
  {{ $key }}: {{ $kept | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}

{{- with $data }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
