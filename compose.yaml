# A router, a prefill worker and a decode worker on this machine's CPUs. See docs/deploy.md.

x-service: &service
  # Other users of this machine can reach the containers' addresses, so the services need a token.
  # The first to start leaves one in the volume: ln fails for the others.
  entrypoint:
    - sh
    - -ec
    - |
      if [ -z "$$SPLITSERVE_SERVICE_TOKEN" ]; then
        token=$$XDG_CACHE_HOME/service-token
        new=$$(mktemp "$$token.XXXXXX")
        python -c 'import secrets; print(secrets.token_hex(32))' > "$$new"
        ln "$$new" "$$token" 2>/dev/null || true
        rm "$$new"
        SPLITSERVE_SERVICE_TOKEN=$$(cat "$$token")
      fi
      export SPLITSERVE_SERVICE_TOKEN
      exec splitserve "$$@"
    - splitserve
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  volumes: ["cache:/cache"]
  restart: unless-stopped
  # Longer than a drain.
  stop_grace_period: 70s

x-environment: &environment
  SPLITSERVE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  SPLITSERVE_SERVICE_TOKEN: ${SPLITSERVE_SERVICE_TOKEN:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-worker: &worker
  <<: *service
  build: {context: ., target: worker}
  environment:
    <<: *environment
    # These containers share no memory, so NIXL would only open a port that no token guards.
    SPLITSERVE_TRANSPORT: grpc
  # A worker takes its threads and the size of its cache from these.
  cpus: ${WORKER_CPUS:-2}
  mem_limit: ${WORKER_MEMORY:-4g}
  shm_size: 1g
  healthcheck:
    test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 50051))"]
    interval: 5s
    start_period: 30m

services:
  router:
    <<: *service
    build: {context: ., target: router}
    command:
      - router
      - --prefill-workers=dns:///prefill:50051
      - --decode-workers=dns:///decode:50051
    environment:
      <<: *environment
      SPLITSERVE_API_KEY: ${SPLITSERVE_API_KEY:-}
      SPLITSERVE_ADMIN_KEY: ${SPLITSERVE_ADMIN_KEY:-}
    # So that it stops first, and finishes its streams while the workers still run.
    depends_on: [prefill, decode]
    ports:
      - "127.0.0.1:${HTTP_PORT:-8000}:8000"
      - "127.0.0.1:${GRPC_PORT:-50051}:50051"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      start_period: 30m

  prefill:
    <<: *worker
    command: [prefill]

  decode:
    <<: *worker
    command: [decode]

volumes:
  cache:
