{{- include "splitserve.restoreEmptyValues" . -}}
{{- define "splitserve.testContainer" -}}
name: generate
image: {{ include "splitserve.image" (list . "router") | toJson }}
command: [python, -c, {{ .Files.Get "files/generate.py" | include "splitserve.text" | toJson }}]
args:
  - http://{{ include "splitserve.name" . }}:{{ int .Values.router.service.httpPort }}
  - "{{ int .Values.startupSeconds }}"
{{- with include "splitserve.secretVariables" (list . (dict "apiKey" "API_KEY")) }}
env: {{- nindent 2 . }}
{{- end }}
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {cpu: 500m, memory: 128Mi}
{{ include "splitserve.containerDefaults" . }}
{{- end -}}

{{- $spec := include "splitserve.podDefaults" . | fromYaml }}
{{- $_ := set $spec "restartPolicy" "Never" }}
{{- $_ = set $spec "containers" (include "splitserve.testContainer" . | fromYaml | list) }}
{{- $whereRoutersRun := pick .Values.router.podSpec "nodeSelector" "tolerations" "securityContext" "serviceAccountName" }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "splitserve.name" . }}-test
  labels:
    {{- include "splitserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec: {{- mergeOverwrite $spec (deepCopy $whereRoutersRun) | toYaml | nindent 2 }}
