"""The chart's pods as processes, in a network namespace whose only addresses for them are IPv6."""

import contextlib
import itertools
import os
import subprocess
import sys
from functools import partial

import pytest

from splitserve.common.base.addresses import join_address
from tests.support.kubernetes import CHART, documents, expand, helm, secrets_of, variables_of
from tests.support.private_network import private_network
from tests.support.processes import COMMAND, Process, patiently
from tests.support.programs import require_program

# Each pod's address, and the names that the cluster's DNS would give it.
PODS = {
    "llm-splitserve-router": ("fd00::1", "llm-splitserve"),
    "llm-splitserve-prefill": ("fd00::2", "llm-splitserve-prefill"),
    "llm-splitserve-decode-node0": (
        "fd00::3",
        "llm-splitserve-decode llm-splitserve-decode-node0-0.llm-splitserve-decode-nodes",
    ),
    "llm-splitserve-decode-node1": ("fd00::4", "follower"),
}
GET = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=5)"
CHECK = """
import sys, grpc
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
check = rpc.HealthStub(grpc.insecure_channel(sys.argv[1])).Check
answer = check(pb.HealthCheckRequest(service=sys.argv[2]), 5)
sys.exit(answer.status != pb.HealthCheckResponse.SERVING)
"""


def probe_command(probe, address):
    """A kubelet sends its probes to the pod's own address."""
    match probe:
        case {"exec": {"command": ["python", *arguments]}}:
            return [sys.executable, *arguments]
        case {"httpGet": {"port": "http", "path": path}}:
            return [sys.executable, "-c", GET, f"http://{join_address(address, 8000)}{path}"]
        case {"grpc": {"port": port, **rest}}:
            target = join_address(address, port)
            return [sys.executable, "-c", CHECK, target, rest.get("service", "")]
    raise NotImplementedError(probe)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pods_with_ipv6_addresses_pass_their_probes_and_hand_off(tiny, tmp_path):
    flags = {"kv-cache-gb": 0.01, "threads": 1}
    values = {
        "model": str(tiny),
        "router": {"flags": {"disagg": "always"}},
        "prefill": {"flags": flags},
        "decode": {"nodes": 2, "tp": 2, "flags": flags},
        "serviceMonitor": {"enabled": True},
        "kvEvents": {"port": 5557, "subscribers": [{"podSelector": {}}]},
    }
    objects = documents(helm("template", "llm", CHART, values=values))
    secrets = secrets_of(objects)
    hosts = tmp_path / "hosts"
    hosts.write_text("".join(f"{address} {names}\n" for address, names in PODS.values()))
    with private_network() as network, contextlib.ExitStack() as stack:
        inside = network.enter
        subprocess.run([*inside, "mount", "--bind", hosts, "/etc/hosts"], check=True)

        def run(command, variables):
            environment = {"PATH": os.defpath} | variables
            return subprocess.run([*inside, *command], env=environment, capture_output=True)

        pods = []
        for owner in (o for o in objects if o["kind"] in ("Deployment", "StatefulSet")):
            address = PODS[owner["metadata"]["name"]][0]
            add = [require_program("ip"), "address", "add", f"{address}/128", "dev", "lo"]
            subprocess.run([*network.enter, *add], check=True)
            [spec] = owner["spec"]["template"]["spec"]["containers"]
            fields = {
                "status.podIP": address,
                "metadata.labels['apps.kubernetes.io/pod-index']": "0",
            }
            variables = variables_of(spec, fields, secrets) | {"SPLITSERVE_HOST": "0.0.0.0"}
            role, *arguments = (expand(word, variables) for word in spec["args"])
            # The pods share one network here, and the router listens on all of its addresses.
            apart = ["--grpc-port=0"] if role == "router" else []
            process = Process(role, *apart, *arguments, command=[*inside, *COMMAND], env=variables)
            pods.append((stack.enter_context(process), spec, address, variables))

        def passes(probe, process, spec, address, variables):
            assert process.popen.poll() is None, process.output
            return run(probe_command(spec[probe], address), variables).returncode == 0

        for probe, pod in itertools.product(["startup", "readiness", "liveness"], pods):
            patiently(partial(passes, f"{probe}Probe", *pod))

        # Where `kubectl port-forward` connects, and where a worker is scraped.
        for url in ("http://127.0.0.1:8000/health", "http://[fd00::3]:9090/metrics"):
            assert run([sys.executable, "-c", GET, url], {}).returncode == 0
        [test] = [o["spec"]["containers"][0] for o in objects if o["kind"] == "Pod"]
        command = [
            sys.executable,
            *(expand(word, {}) for word in test["command"][1:] + test["args"]),
        ]
        assert b"answered 401" in run(command, {}).stderr
        patiently(lambda: b'"prefill-' in run(command, variables_of(test, {}, secrets)).stdout)
