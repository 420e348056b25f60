#!/usr/bin/env bash
# Calls a running server with grpcurl, which learns the API by reflection.
#
# examples/grpcurl.sh 127.0.0.1:50051
set -euo pipefail

grpcurl -plaintext -H "Authorization: Bearer ${SPLITSERVE_API_KEY:-unused}" -d @ \
  "${1:-127.0.0.1:50051}" splitserve.v1.Inference/Generate <<'JSON'
{
  "chat": {"messages": [{"role": "user", "content": "Name three planets."}]},
  "sampling": {"max_tokens": 32, "temperature": 0}
}
JSON
