"""The chart against a real API server."""

import base64

import pytest

from tests.support.kubernetes import (
    CHART,
    EXAMPLES,
    control_plane,
    documents,
    helm,
    secrets_of,
    variables_of,
)
from tests.support.processes import patiently
from tests.support.programs import REPOSITORY

KINDS = (
    "pods", "deployments", "statefulsets", "services", "secrets", "persistentvolumeclaims",
    "poddisruptionbudgets", "horizontalpodautoscalers", "networkpolicies", "ingresses",
    "servicemonitors", "prometheusrules", "scaledobjects",
)  # fmt: skip
VALUES_FILES = [*sorted(EXAMPLES.glob("*.yaml")), REPOSITORY / "tests/helm/everything.yaml"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.define_operators_resources()
        yield cluster


def secrets_in_use(namespace):
    """By the routers. The Secret `keys`, which everything.yaml names, is not there."""
    [router] = [d for d in namespace.list("deployments") if "router" in d["metadata"]["name"]]
    [container] = router["spec"]["template"]["spec"]["containers"]
    secrets = secrets_of(namespace.list("secrets")) | {"keys": {"api": ""}}
    return variables_of(container, {}, secrets)


def images(namespace):
    owners = namespace.list("deployments") + namespace.list("statefulsets")
    return [owner["spec"]["template"]["spec"]["containers"][0]["image"] for owner in owners]


@pytest.mark.parametrize("file", VALUES_FILES, ids=lambda file: file.stem)
def test_values_lint_install_upgrade_and_uninstall(cluster, file):
    helm("lint", "--strict", CHART, "--values", file)
    namespace = cluster.namespace("privileged" if "rdma" in file.name else "restricted")
    notes = namespace.helm("install", "llm", CHART, "--values", file)
    assert f"http://llm-splitserve.{namespace.name}:" in notes
    namespace.wait_for_pods()
    [test] = documents(namespace.helm("get", "hooks", "llm"))
    cluster.create(namespace.path("pods") + "?dryRun=All&fieldValidation=Strict", test)

    secrets = secrets_in_use(namespace)
    namespace.helm("upgrade", "llm", CHART, "--values", file, "--set=image.version=next")
    assert all(":next-" in image for image in images(namespace))
    assert secrets_in_use(namespace) == secrets

    namespace.helm("uninstall", "llm")
    patiently(lambda: not any(map(namespace.list, KINDS)))


def test_a_service_token_that_is_no_longer_given_stays_for_old_and_new_pods(cluster):
    namespace = cluster.namespace()
    namespace.helm("install", "llm", CHART, "--set=model=a/b,secrets.serviceToken=sesame")
    before, stored = secrets_in_use(namespace), secrets_of(namespace.list("secrets"))
    assert not any(secret.get("immutable") for secret in namespace.list("secrets"))
    namespace.helm("upgrade", "llm", CHART, "--set=model=a/b")
    assert secrets_in_use(namespace) == before
    assert secrets_of(namespace.list("secrets"))["llm-splitserve"] == stored["llm-splitserve"]


def test_a_second_render_without_a_cluster_cannot_change_the_generated_secrets(cluster):
    namespace = cluster.namespace()

    def apply(hub_token):
        rendered = helm("template", "llm", CHART, f"--set=model=a/b,secrets.hubToken={hub_token}")
        return {
            secret["metadata"]["name"]: cluster.api.patch(
                f"{namespace.path('secrets')}/{secret['metadata']['name']}?fieldManager=test",
                json=secret,
                headers={"Content-Type": "application/apply-patch+yaml"},
            ).status_code
            for secret in documents(rendered)
            if secret["kind"] == "Secret"
        }

    assert set(apply("first").values()) == {201}
    assert apply("second") == {
        "llm-splitserve": 200,
        "llm-splitserve-api-key": 422,
        "llm-splitserve-service-token": 422,
    }


def test_a_change_of_tenants_replaces_no_router_and_an_autoscaler_asks_for_their_count(cluster):
    namespace = cluster.namespace()
    values = {
        "model": "a/b",
        "router": {"flags": {"gap-limit": 0.1}},
        "decode": {"autoscaling": {"enabled": True}},
        "serviceMonitor": {"enabled": True},
    }
    templates = []
    for key in "old", "new":
        tenants = f'[[tenants]]\nname = "a"\nkeys = ["{key}"]\n'
        given = values | {"secrets": {"tenants": tenants}}
        namespace.helm("upgrade", "--install", "llm", CHART, values=given)
        stored = secrets_of(namespace.list("secrets"))["llm-splitserve"]["tenants"]
        assert base64.b64decode(stored).decode() == tenants
        templates.append([one["spec"]["template"] for one in namespace.list("deployments")])
    assert templates[0] == templates[1]
    [scaler] = namespace.list("horizontalpodautoscalers")
    assert (
        scaler["spec"]["metrics"][0]["external"]["metric"]["name"] == "splitserve_desired_workers"
    )


def test_the_restricted_level_is_enforced(cluster):
    namespace = cluster.namespace("restricted")
    namespace.helm("install", "llm", CHART, "--values", EXAMPLES / "multi-node-rdma.yaml")
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        namespace.wait_for_pods()


@pytest.mark.parametrize(
    ("values", "named"),
    [({}, "model is required"), ({"model": "a/b", "decode": {"tp": 0}}, "/decode/tp")],
)
def test_a_refused_install_leaves_nothing(cluster, values, named):
    namespace = cluster.namespace()
    with pytest.raises(AssertionError, match=named):
        namespace.helm("install", "llm", CHART, values=values)
    assert not any(map(namespace.list, KINDS))


@pytest.mark.slow
def test_an_upgrade_may_change_how_many_pods_a_worker_spans(cluster):
    namespace = cluster.namespace()
    for nodes, stateful_sets in [(1, 0), (2, 2), (3, 3), (1, 0)]:
        values = {"model": "a/b", "decode": {"nodes": nodes, "pp": nodes}}
        namespace.helm("upgrade", "--install", "llm", CHART, values=values)
        assert len(namespace.list("statefulsets")) == stateful_sets


@pytest.mark.slow
def test_awkward_release_names_share_a_namespace(cluster):
    namespace = cluster.namespace()
    releases = ["splitserve", "123", "v1.2", "v1-2", "a" * 52 + "b", "a" * 52 + "c"]
    for release in releases:
        values = {"model": "a/b", "prefill": {"nodes": 2, "tp": 2}}
        namespace.helm("install", release, CHART, values=values)
    assert len(namespace.wait_for_pods()) == 4 * len(releases)
