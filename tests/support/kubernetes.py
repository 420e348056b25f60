"""A control plane on loopback, and Helm. There is no node, so pods are made and stay Pending."""

import base64
import contextlib
import json
import os
import re
import secrets
import ssl
import subprocess

import httpx
import trustme
import yaml

from tests.support.processes import Process, free_port, patiently
from tests.support.programs import REPOSITORY, require_program

CHART = REPOSITORY / "helm/splitserve"
EXAMPLES = REPOSITORY / "helm/examples"

_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,garbagecollector,pvc-protection"
_GROUPS = {
    "deployments": "apps/v1",
    "statefulsets": "apps/v1",
    "poddisruptionbudgets": "policy/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "networkpolicies": "networking.k8s.io/v1",
    "ingresses": "networking.k8s.io/v1",
    "servicemonitors": "monitoring.coreos.com/v1",
    "prometheusrules": "monitoring.coreos.com/v1",
    "scaledobjects": "keda.sh/v1alpha1",
}


def _operators_resource(group, version, kind):
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    plural, version = f"{kind.lower()}s", {"name": version, "served": True, "storage": True}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
        },
    }


def run_helm(*arguments, values=None, kubeconfig=os.devnull):
    """Never with the user's own cluster."""
    command = [require_program("helm"), *map(str, arguments)]
    command += [] if values is None else ["--values", "-"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HELM_KUBE")}
    return subprocess.run(
        command,
        input=json.dumps(values),
        env=environment | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
    )


def helm(*arguments, **options):
    result = run_helm(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def documents(text):
    return [document for document in yaml.safe_load_all(text) if document]


def expand(text, variables):
    """As a kubelet does: $(NAME) where it is defined, and $$ as $."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", str(text)
    )


def variables_of(container, fields, secrets):
    """As a kubelet sets them. `secrets` has each Secret's data by its name."""
    variables = {}
    for variable in container.get("env", []):
        match variable.get("valueFrom"):
            case {"fieldRef": {"fieldPath": path}}:
                value = fields[path]
            case {"secretKeyRef": {"name": name, "key": key}}:
                value = base64.b64decode(secrets[name][key]).decode()
            case _:
                value = expand(variable["value"], variables)
        variables[variable["name"]] = value
    return variables


def secrets_of(objects):
    """A list from the API server leaves out its items' kind."""
    return {
        o["metadata"]["name"]: o["data"] for o in objects if o.get("kind", "Secret") == "Secret"
    }


def selects(selector, labels):
    """For a label selector of the kinds that the chart uses."""
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(expression["key"]) in expression["values"] for expression in expressions
    )


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def helm(self, *arguments, values=None):
        where = ("--namespace", self.name)
        return helm(*arguments, *where, values=values, kubeconfig=self.cluster.kubeconfig)

    def path(self, plural):
        group = f"apis/{_GROUPS[plural]}" if plural in _GROUPS else "api/v1"
        return f"/{group}/namespaces/{self.name}/{plural}"

    def list(self, plural):
        return self.cluster.api.get(self.path(plural)).raise_for_status().json()["items"]

    def create(self, plural, manifest):
        return self.cluster.create(self.path(plural), manifest)

    def wait_for_pods(self):
        """Until the controllers have made them all. Admission may refuse one, and then fails."""
        owners = self.list("deployments") + self.list("statefulsets")
        wanted = sum(owner["spec"]["replicas"] for owner in owners)

        def found():
            refusals = [e["message"] for e in self.list("events") if e["reason"] == "FailedCreate"]
            assert not refusals, refusals
            pods = self.list("pods")
            return len(pods) >= wanted and pods

        return patiently(found)


class Cluster:
    def __init__(self, api, kubeconfig):
        self.api = api
        self.kubeconfig = kubeconfig

    def create(self, path, manifest):
        response = self.api.post(path, json=manifest)
        assert response.is_success, response.text
        return response.json()

    def define_operators_resources(self):
        """With any fields."""
        for api, kind in [
            ("monitoring.coreos.com/v1", "ServiceMonitor"),
            ("monitoring.coreos.com/v1", "PrometheusRule"),
            ("keda.sh/v1alpha1", "ScaledObject"),
        ]:
            resource = _operators_resource(*api.split("/"), kind)
            self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", resource)
            patiently(lambda api=api, kind=kind: kind in self.api.get(f"/apis/{api}").text)

    def namespace(self, pod_security="restricted"):
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        metadata = {"name": f"test-{secrets.token_hex(4)}", "labels": labels}
        self.create("/api/v1/namespaces", {"metadata": metadata})
        namespace = Namespace(self, metadata["name"])
        patiently(lambda: namespace.list("serviceaccounts"))
        return namespace


@contextlib.contextmanager
def control_plane(folder):
    programs = ("etcd", "kube-apiserver", "kube-controller-manager", "helm")
    etcd, api_server, controller_manager, _ = map(require_program, programs)
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex(16)
    authority, certificate, key, tokens, kubeconfig = _write_credentials(folder, url, token)

    with contextlib.ExitStack() as stack:

        def start(program, **flags):
            arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            process = stack.enter_context(Process(*arguments, command=[program]))
            stack.callback(process.popen.kill)  # nothing is worth a graceful end
            return process

        start(
            etcd,
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = start(
            api_server,
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=tokens,
            authorization_mode="RBAC",
            service_account_issuer=url,
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/16",
        )
        api = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            timeout=120,
            trust_env=False,
        )
        stack.enter_context(api)

        def is_ready():
            assert server.popen.poll() is None, server.output
            with contextlib.suppress(httpx.TransportError):
                return api.get("/readyz").is_success

        patiently(is_ready)
        start(
            controller_manager,
            kubeconfig=kubeconfig,
            controllers=_CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )
        yield Cluster(api, kubeconfig)


def _write_credentials(folder, url, token):
    names = ("authority.pem", "certificate.pem", "key.pem", "tokens.csv", "kubeconfig")
    authority, certificate, key, tokens, kubeconfig = files = [folder / name for name in names]
    issuer = trustme.CA()
    issued = issuer.issue_cert("127.0.0.1")
    issuer.cert_pem.write_to_path(authority)
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    tokens.write_text(f"{token},test,test,system:masters\n")
    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": url, "certificate-authority": str(authority)}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
    return files
