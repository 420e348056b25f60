"""Does for a namespace's pods what a kubelet and the cluster's DNS would, with Docker."""

import itertools
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.containers import Container, succeeds
from tests.support.kubernetes import expand, secrets_of, selects, variables_of

_UNITS = {"m": 0.001, "": 1, "Mi": 2**20, "Gi": 2**30}


@dataclass(frozen=True)
class Pod:
    spec: dict  # of its one container
    container: Container
    address: str
    labels: dict

    def passes(self, probe):
        assert self.container.is_running, self.container.output
        match self.spec[probe]:
            case {"exec": {"command": command}}:
                return succeeds("exec", self.container.name, *command)
            case {"httpGet": {"port": port, "path": path}}:
                return self._get(_port_number(self.spec, port), path)
            case {"grpc": {"port": port, "service": service}}:
                return self._check_health(port, service)
        raise NotImplementedError(self.spec[probe])

    def _get(self, port, path):
        try:
            response = httpx.get(f"http://{self.address}:{port}{path}", trust_env=False)
        except httpx.TransportError:
            return False
        return 200 <= response.status_code < 400

    def _check_health(self, port, service):
        request = health_pb2.HealthCheckRequest(service=service)
        with grpc.insecure_channel(f"{self.address}:{port}") as channel:
            try:
                response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
            except grpc.RpcError:
                return False
        return response.status == response.SERVING


class Kubelet:
    """Its DNS lists a pod from the start, and not only while it is ready."""

    def __init__(self, namespace, network, scratch, claims):
        self._network = network
        self._scratch = scratch
        self._claims = claims
        self._services = namespace.list("services")
        self._secrets = secrets_of(namespace.list("secrets"))

    def run(self, pod):
        [spec] = pod["spec"]["containers"]
        # As in Kubernetes, another container holds the network, so the address is known first.
        sandbox = self._network.run(
            spec["image"], "infinity", aliases=self._names(pod), options=["--entrypoint=sleep"]
        )
        address = sandbox.address
        variables = self._variables(pod, spec, address)
        command = [expand(word, variables) for word in spec.get("command", [])]
        options = [
            *(f"--entrypoint={program}" for program in command[:1]),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *_confinement(pod["spec"]["securityContext"] | spec["securityContext"]),
            *_limits(spec["resources"]["limits"]),
            *(self._mount(pod, mount) for mount in spec.get("volumeMounts", [])),
        ]
        arguments = [*command[1:], *(expand(word, variables) for word in spec["args"])]
        container = self._network.run(spec["image"], *arguments, options=options, beside=sandbox)
        return Pod(spec, container, address, pod["metadata"]["labels"])

    def scraped_urls(self, monitor, pod):
        """Those that a ServiceMonitor leads to in that pod."""
        return [
            f"http://{pod.address}:{_port_number(pod.spec, port['targetPort'])}{endpoint['path']}"
            for service in self._services_of(pod.labels)
            if selects(monitor["selector"], service["metadata"]["labels"])
            for port, endpoint in itertools.product(service["spec"]["ports"], monitor["endpoints"])
            if port["name"] == endpoint["port"]
        ]

    def _services_of(self, labels):
        selecting = [service for service in self._services if service["spec"].get("selector")]
        return [s for s in selecting if s["spec"]["selector"].items() <= labels.items()]

    def _names(self, pod):
        for service in self._services_of(pod["metadata"]["labels"]):
            name, spec = service["metadata"]["name"], service["spec"]
            yield name
            if spec["clusterIP"] != "None":  # nothing here could map one port to another
                [container] = pod["spec"]["containers"]
                assert all(
                    _port_number(container, p["targetPort"]) == p["port"] for p in spec["ports"]
                )
            elif pod["spec"].get("subdomain") == name and spec.get("publishNotReadyAddresses"):
                yield f"{pod['spec']['hostname']}.{name}"

    def _variables(self, pod, spec, address):
        fields = {f"metadata.labels['{k}']": v for k, v in pod["metadata"]["labels"].items()}
        fields["status.podIP"] = address
        variables = self._service_links() if pod["spec"]["enableServiceLinks"] else {}
        return variables | variables_of(spec, fields, self._secrets)

    def _service_links(self):
        links = {}
        for service in self._services:
            host, port = service["spec"]["clusterIP"], service["spec"]["ports"][0]["port"]
            if host != "None":
                prefix = service["metadata"]["name"].upper().replace("-", "_")
                links[f"{prefix}_PORT"] = f"tcp://{host}:{port}"
        return links

    def _mount(self, pod, mount):
        [volume] = [volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"]]
        match volume:
            case {"emptyDir": {"medium": "Memory", "sizeLimit": size}}:
                return f"--tmpfs={mount['mountPath']}:size={_quantity(size)},mode=1777"
            case {"persistentVolumeClaim": {"claimName": name}}:
                folder = self._claims[name]
            case {"emptyDir": _}:
                folder = Path(tempfile.mkdtemp(dir=self._scratch))
                folder.chmod(0o777)
        return f"--volume={folder}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"


def _confinement(context):
    yield f"--user={context['runAsUser']}:{context['runAsGroup']}"
    yield from (f"--cap-drop={name}" for name in context["capabilities"]["drop"])
    if context["readOnlyRootFilesystem"]:
        yield "--read-only"
    if not context["allowPrivilegeEscalation"]:
        yield "--security-opt=no-new-privileges"


def _limits(limits):
    flags = {"cpu": "--cpus", "memory": "--memory"}
    return [f"{flags[name]}={_quantity(amount)}" for name, amount in limits.items()]


def _quantity(text):
    number, unit = re.fullmatch(r"(\d+)(\D*)", text).groups()
    return int(number) * _UNITS[unit]


def _port_number(container, port):
    return {named["name"]: named["containerPort"] for named in container["ports"]}.get(port, port)
