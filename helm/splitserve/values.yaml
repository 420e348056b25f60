# A Hugging Face hub id, or a folder in the pods. Required.
model: ""
# The hub branch, tag or commit. A commit keeps pods that start later on the same weights.
revision: ""

image:
  # It holds the tags VERSION-router, VERSION-cpu and VERSION-cuda.
  repository: splitserve
  # Default: the chart's appVersion.
  version: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Each is the text itself, or {name: SECRET, key: KEY} for a Secret of yours.
#   hubToken: for gated and private models
#   apiKey: what clients must send. Default: random, and kept across upgrades
#   adminKey: what the admin routes need
#   serviceToken: what the services send each other. Default: random, and kept across upgrades
#   responseStore: the URL of a Redis or Valkey server, if several routers share stored responses
#   tenants: the file of --tenants. Routers read a change of it without a restart
secrets: {}

# How long a pod may take to download and load the model.
startupSeconds: 1800
# How long a pod that is told to stop may take to finish or hand over its requests.
drainSeconds: 60

# One volume for all pods, with the downloads and the fingerprints of the weights.
# Without it each pod downloads the model for itself.
modelCache:
  # Either the name of a claim of yours,
  existingClaim: ""
  # or the size of a new one.
  size: ""
  storageClass: ""
  accessMode: ReadWriteMany
  # Without a claim: the room on its node's disk that each worker's pod requests for the weights.
  ephemeralSize: 10Gi

# One volume for all prefill and decode workers, with prefixes that outlive them.
diskCache:
  # GiB that its files may take. 0 keeps none.
  gb: 0
  # The name of a claim of yours. Default: a new one, a tenth larger than that.
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany

# For every pod, as in a pod's spec.
env: []
volumes: []
volumeMounts: []

router:
  replicas: 1
  # Serves whoever reaches it, without an API key.
  allowAnonymous: false
  # Flags of `splitserve router`, without the dashes: {served-model-name: chat}
  flags: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  service:
    type: ClusterIP
    httpPort: 8000
    grpcPort: 50051
    annotations: {}
  autoscaling:
    # Between `replicas` and `maxReplicas`.
    enabled: false
    maxReplicas: 4
    # As in a HorizontalPodAutoscaler. Default: 80% of the requested CPU.
    metrics: []
  env: []
  podLabels: {}
  podAnnotations: {}
  # Merged over the pod's spec: nodeSelector, tolerations, affinity, runtimeClassName and so on.
  podSpec: {}
  # Merged over the container's.
  securityContext: {}

prefill:
  # Workers. With 0, decode workers compute their own prompts.
  replicas: 1
  tp: 1
  pp: 1
  dp: 1
  # The pods that one worker spans.
  nodes: 1
  # For each pod, and at least one for each of its ranks. 0 runs on the CPU.
  gpus: 0
  # Flags of `splitserve prefill`, without the dashes: {max-batch-tokens: 4096}
  flags: {}
  # For each pod. Its threads follow the CPU limit, and a CPU's cache the memory limit.
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}
  # /dev/shm, through which the ranks of a pod talk. What is used counts as memory.
  shmSize: 1Gi
  # An upgrade starts a new worker before it stops an old one. Without spare GPUs, turn this off.
  surge: true
  autoscaling:
    enabled: false
    maxReplicas: 4
    # Default: the routers' own count, if router.flags has first-token-limit or gap-limit.
    metrics: []
  env: []
  podLabels: {}
  podAnnotations: {}
  podSpec: {}
  securityContext: {}

# As for prefill, with at least one replica.
decode:
  replicas: 1
  tp: 1
  pp: 1
  dp: 1
  nodes: 1
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}
  shmSize: 1Gi
  surge: true
  autoscaling:
    enabled: false
    maxReplicas: 4
    metrics: []
  env: []
  podLabels: {}
  podAnnotations: {}
  podSpec: {}
  securityContext: {}

# Encoders of images, as for prefill. Each is one rank. With 0, prefill encodes by itself.
encode:
  replicas: 0
  tp: 1
  pp: 1
  dp: 1
  nodes: 1
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: 1, memory: 2Gi}
    limits: {cpu: 2, memory: 4Gi}
  shmSize: 1Gi
  surge: true
  autoscaling:
    enabled: false
    maxReplicas: 4
    metrics: []
  env: []
  podLabels: {}
  podAnnotations: {}
  podSpec: {}
  securityContext: {}

networkPolicy:
  # Only this release's routers and workers may connect to its workers.
  enabled: true
  # Who may connect to the routers, as in a policy's `from`. Default: anyone.
  clients: []

# Plain KV events for llm-d. They hold the tokens of prompts, and the routers do not need them.
kvEvents:
  # Where each worker publishes them, such as 5557. Its replica n adds n. 0 publishes none.
  port: 0
  # Who may connect to those ports, and to the workers' metrics on 9090, as in a policy's `from`.
  subscribers: []

# Has the Prometheus Operator scrape the routers, and the workers on port 9090.
serviceMonitor:
  enabled: false
  labels: {}

# Has KEDA scale the workers to the routers' count, which then needs no adapter for external metrics.
keda:
  # The URL of that Prometheus. Empty makes plain HorizontalPodAutoscalers.
  prometheus: ""

# Alert rules for the same Prometheus.
alerts:
  enabled: false
  labels: {}

# A ConfigMap that Grafana's sidecar turns into a dashboard.
dashboard:
  enabled: false
  labels: {}

# For HTTP.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}
