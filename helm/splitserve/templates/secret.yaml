{{- include "splitserve.restoreEmptyValues" . -}}
{{- $name := include "splitserve.name" . }}
{{- $data := dict }}
{{- range $key, $given := .Values.secrets }}
{{- if and $given (kindIs "string" $given) }}{{ $_ := set $data $key (b64enc $given) }}{{ end }}
{{- end }}
{{- if not .Values.secrets.serviceToken }}
{{- /* Old and new pods talk to each other during an upgrade, so the token must stay. */}}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "serviceToken" "" }}
{{- $_ := set $data "serviceToken" ($kept | default (randAlphaNum 40 | b64enc)) }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
