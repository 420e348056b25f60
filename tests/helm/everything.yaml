# Every optional part of the chart.
model: /models/small
image: {repository: "registry.example.com:5000/splitserve", pullSecrets: [registry]}
secrets: {hubToken: hub, apiKey: {name: keys, key: api}, adminKey: admin}
modelCache: {size: 1Gi, storageClass: shared}
env: [{name: UCX_LOG_LEVEL, value: info}]
volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
router:
  service: {type: LoadBalancer, httpPort: 80, annotations: {example.com/internal: "true"}}
  autoscaling: {enabled: true}
  podLabels: {team: "007"}
  podSpec: {nodeSelector: {pool: front}}
prefill:
  gpus: 1
  autoscaling:
    enabled: true
    metrics:
      - type: Pods
        pods: {metric: {name: waiting}, target: {type: AverageValue, averageValue: 4}}
decode: {replicas: 2, nodes: 3, pp: 3}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: apps}}}]
kvEvents:
  port: 5557
  subscribers: [{podSelector: {matchLabels: {app: llm-d}}}]
serviceMonitor: {enabled: true, labels: {release: prometheus}}
alerts: {enabled: true, labels: {release: prometheus}}
dashboard: {enabled: true}
ingress: {enabled: true, className: traefik, host: "*.example.com", tlsSecret: tls}
