{{- include "splitserve.restoreEmptyValues" . -}}
{{- $name := include "splitserve.name" . }}
{{- $claims := dict }}
{{- if .Values.modelCache.size }}
{{- $_ := set $claims $name .Values.modelCache }}
{{- end }}
{{- if and .Values.diskCache.gb (not .Values.diskCache.existingClaim) }}
{{- /* Workers see each other's files a little late, and so may overshoot. */}}
{{- $size := printf "%dGi" (add (int .Values.diskCache.gb) (div (int .Values.diskCache.gb) 10) 1) }}
{{- $_ := set $claims (printf "%s-kv" $name) (merge (dict "size" $size) .Values.diskCache) }}
{{- end }}
{{- range $claim, $own := $claims }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  accessModes: [{{ $own.accessMode | default "ReadWriteMany" }}]
  {{- with $own.storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson $own.size }}
{{- end }}
