# DeepSeek-V3.2 on six nodes with eight H200s each: a prefill worker of two nodes, and a decode
# worker of four whose 32 replicas share the experts. The layout is checked on paper only:
#
#   splitserve plan deepseek-ai/DeepSeek-V3.2 --prefill-tp 8 --prefill-pp 2 --decode-dp 32 --ep \
#     --max-batch-tokens 512 --max-running 128 --tokens 128000 --gpu h200
#
# The checkpoint has no chat template, so give the router one before you install the chart:
#
#   kubectl create configmap chat-template --from-file=chat_template.jinja
#
# The names of the RDMA resource and network are those of your device plugin and of Multus.
model: deepseek-ai/DeepSeek-V3.2

startupSeconds: 7200
drainSeconds: 300

modelCache:
  size: 1Ti

volumes:
  - name: chat-template
    configMap: {name: chat-template}
volumeMounts:
  - {name: chat-template, mountPath: /chat-template, readOnly: true}

router:
  replicas: 2
  flags:
    chat-template: /chat-template/chat_template.jinja

prefill: &worker
  nodes: 2
  gpus: 8
  tp: 8
  pp: 2
  shmSize: 16Gi
  flags:
    transport: nixl
    max-batch-tokens: 8192
  resources:
    requests: {cpu: 32, memory: 512Gi}
    limits: {cpu: 64, memory: 512Gi, rdma/ib: 1}
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: rdma
  podSpec:
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-H200
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # To lock memory for RDMA, as multi-node-rdma.yaml explains.
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    capabilities:
      add: [IPC_LOCK]

decode:
  <<: *worker
  nodes: 4
  tp: 1
  pp: 1
  dp: 32
  flags:
    transport: nixl
    ep: true
    # Each replica's experts see the rows of all 32, so a step's memory grows 32 times as fast.
    max-batch-tokens: 512
    max-running: 128
