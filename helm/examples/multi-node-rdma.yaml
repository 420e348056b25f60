# Workers of two nodes with eight GPUs each, which hand off over RDMA.
# The names of the RDMA resource and network are those of your device plugin and of Multus.
model: deepseek-ai/DeepSeek-V3

startupSeconds: 7200
drainSeconds: 300

modelCache:
  size: 1Ti

router:
  replicas: 2

prefill: &worker
  nodes: 2
  gpus: 8
  tp: 8
  pp: 2
  shmSize: 16Gi
  flags:
    # Refuses to start without NIXL, where `auto` would settle for gRPC.
    transport: nixl
    max-batch-tokens: 8192
  resources:
    requests: {cpu: 32, memory: 512Gi}
    limits: {cpu: 64, memory: 512Gi, rdma/ib: 1}
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: rdma
  podSpec:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # RDMA locks memory, and a capability takes effect only for root. Where the container runtime
  # sets no limit on locked memory, drop this.
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    capabilities:
      add: [IPC_LOCK]

decode:
  <<: *worker
  replicas: 2
  flags:
    transport: nixl
    max-batch-tokens: 2048
