{{- with .Values.modelCache }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "splitserve.name" $ }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests:
      storage: {{ toJson .size }}
{{- end }}
{{- end }}
