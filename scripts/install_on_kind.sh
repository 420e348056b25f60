#!/usr/bin/env bash
# Builds the images, installs the CPU example on a new kind cluster, and tests and upgrades it.
# Needs docker, kind, kubectl and helm. The cluster is deleted at the end, unless KEEP=1.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in docker kind kubectl helm; do
  command -v "$program" >/dev/null || { echo "error: $program is not installed." >&2; exit 1; }
done

version=$(sed -n 's/^appVersion: //p' helm/splitserve/Chart.yaml)
docker build --target router --tag "splitserve:$version-router" .
docker build --target worker --tag "splitserve:$version-cpu" .

cluster=splitserve-$$
# A file of its own, so that no other cluster is touched.
KUBECONFIG=$(mktemp)
export KUBECONFIG

finish() {
  if [ $? != 0 ]; then
    kubectl get pods,events --namespace llm || true
    kubectl logs --namespace llm --selector app.kubernetes.io/instance=llm --prefix --tail 50 || true
  fi
  if [ "${KEEP:-}" = 1 ]; then
    echo "The cluster $cluster is still there. Use it with: export KUBECONFIG=$KUBECONFIG"
  else
    kind delete cluster --name "$cluster"
    rm -f "$KUBECONFIG"
  fi
}
trap finish EXIT

kind create cluster --name "$cluster" --wait 5m
kind load docker-image --name "$cluster" "splitserve:$version-router" "splitserve:$version-cpu"
kubectl create namespace llm
kubectl label namespace llm pod-security.kubernetes.io/enforce=restricted

install_and_test() {
  helm upgrade --install llm helm/splitserve --namespace llm --values helm/examples/cpu.yaml \
    --wait --timeout 15m "$@"
  helm test llm --namespace llm --logs
}
install_and_test
install_and_test --set decode.nodes=2,decode.pp=2
