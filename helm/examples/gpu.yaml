# One GPU for each worker, and four in all. Needs NVIDIA's device plugin and a ReadWriteMany class.
model: Qwen/Qwen3-8B

modelCache:
  size: 50Gi

router:
  replicas: 2

prefill: &worker
  replicas: 2
  gpus: 1
  surge: false
  flags:
    max-batch-tokens: 8192
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {cpu: 8, memory: 32Gi}
  podSpec:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode:
  <<: *worker
  flags:
    max-batch-tokens: 2048
    max-running: 256
