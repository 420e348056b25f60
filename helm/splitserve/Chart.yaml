apiVersion: v2
name: splitserve
description: An LLM server that runs prefill and decode as separate services
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep and the pod-index label.
kubeVersion: ">=1.30.0-0"
