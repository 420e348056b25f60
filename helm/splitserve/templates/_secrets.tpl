{{/* The secrets that the chart makes because none is given, with the names of their Secrets. */}}
{{- define "splitserve.generatedSecrets" -}}
{{- $name := include "splitserve.name" . -}}
{{- if not .Values.secrets.serviceToken }}
serviceToken: {{ $name }}-service-token
{{- end }}
{{- if not (or .Values.secrets.apiKey .Values.router.allowAnonymous) }}
apiKey: {{ $name }}-api-key
{{- end }}
{{- end -}}

{{/* Where a secret is, as {name, key}, or nothing if there is none. Takes the root and its name. */}}
{{- define "splitserve.secretRef" -}}
{{- $root := first . -}}
{{- $secret := last . -}}
{{- $given := get $root.Values.secrets $secret -}}
{{- $generated := get (include "splitserve.generatedSecrets" $root | fromYaml) $secret -}}
{{- if kindIs "map" $given -}}
{{- toJson $given -}}
{{- else if or $given $generated -}}
{{- dict "name" ($generated | default (include "splitserve.name" $root)) "key" $secret | toJson -}}
{{- end -}}
{{- end -}}

{{/* Takes the root, and the variables by the names of their secrets. */}}
{{- define "splitserve.secretVariables" -}}
{{- $root := first . -}}
{{- range $secret, $variable := last . }}
{{- with include "splitserve.secretRef" (list $root $secret) }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{ . }}
{{- end }}
{{- end }}
{{- end -}}
