# A small model on CPUs. It fits a laptop's cluster, and the restricted Pod Security level.
model: HuggingFaceTB/SmolLM2-135M-Instruct

prefill:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 2Gi}

decode:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 2Gi}
