{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "splitserve.name" $ }}
  labels: {{- include "splitserve.labels" $ | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ toJson .host }}]
      secretName: {{ toJson .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ toJson .host }}
      http:
        paths:
          # Not /metrics or the probes, which need no key.
          - path: /v1
            pathType: Prefix
            backend:
              service:
                name: {{ include "splitserve.name" $ }}
                port: {name: http}
{{- end }}
{{- end }}
