# A fleet for several teams, which grows and shrinks to meet its limits. Needs the Prometheus
# Operator, KEDA, a ReadWriteMany class, and the tenants' file:
#   kubectl create secret generic llm-tenants --from-file=tenants.toml
model: Qwen/Qwen3-8B

secrets:
  tenants: {name: llm-tenants, key: tenants.toml}

modelCache:
  size: 50Gi
diskCache:
  gb: 500

router:
  replicas: 2
  flags:
    first-token-limit: 2
    gap-limit: 0.05

serviceMonitor:
  enabled: true
keda:
  prometheus: http://prometheus-operated.monitoring:9090

prefill: &worker
  replicas: 2
  gpus: 1
  autoscaling:
    enabled: true
    maxReplicas: 16
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {cpu: 8, memory: 32Gi}
  podSpec:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode: *worker
