"""What values turn into, and which are refused."""

import json
import runpy
import socket
import subprocess
from collections import defaultdict
from importlib.metadata import version
from itertools import product
from unittest import mock

import psutil
import pytest
import yaml

from splitserve.cli import build_parser
from splitserve.cli.flags import read_settings
from splitserve.common.base.addresses import listen, split_address
from splitserve.common.config.settings import clean_secret, variable_name
from tests.support.kubernetes import (
    CHART,
    EXAMPLES,
    documents,
    expand,
    helm,
    run_helm,
    secrets_of,
    selects,
    variables_of,
)
from tests.support.programs import REPOSITORY, require_program

EVERYTHING = REPOSITORY / "tests/helm/everything.yaml"
VALUES_FILES = [*sorted(EXAMPLES.glob("*.yaml")), EVERYTHING]


def render(*arguments, release="llm", **values):
    return documents(helm("template", release, CHART, *arguments, values=values))


def of_kind(objects, *kinds):
    return [manifest for manifest in objects if manifest["kind"] in kinds]


def templates(objects):
    """By the end of the owner's name: router, decode, decode-node1."""
    return {
        owner["metadata"]["name"].partition("splitserve-")[2]: owner["spec"]["template"]
        for owner in of_kind(objects, "Deployment", "StatefulSet")
    }


def variables(objects):
    """Those of each pod, the test's too."""
    pods = templates(objects) | {"test": of_kind(objects, "Pod")[0]}
    fields, secrets = defaultdict(str), secrets_of(objects)
    return {
        n: variables_of(pod["spec"]["containers"][0], fields, secrets) for n, pod in pods.items()
    }


def has_ipv6_loopback():
    return any(a.address == "::1" for all_ in psutil.net_if_addrs().values() for a in all_)


def settings_of(template, **given):
    """As the command line would read them in that pod."""
    [container] = template["spec"]["containers"]
    given = {"POD_IP": "192.0.2.1", "LEADER": "leader"} | given
    parsed = build_parser().parse_args([expand(word, given) for word in container["args"]])
    return read_settings(parsed.command.schema, parsed, {})


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model=", "model is required"),
        ("modle=a/b", "modle"),
        ("alerts.enabled=true", "needs serviceMonitor.enabled"),
        ("decode.tp=0", "/decode/tp"),
        ("decode.tp=two", "/decode/tp"),
        ("decode.tp=null", "'tp'"),
        ("decode.replica=2", "replica"),
        ("decode.replicas=0", "/decode/replicas"),
        ("prefill.tp=2,prefill.pp=2,prefill.gpus=3", "prefill.gpus is 3, and a pod has 4 ranks"),
        ("decode.tp=3,decode.nodes=2,decode.gpus=1", "decode.gpus is 1, and a pod has 2 ranks"),
        ("decode.nodes=2", "decode.nodes is 2"),
        (r"decode.resources.limits.nvidia\.com/gpu=1", "Set decode.gpus"),
        ("decode.shmSize=1GB", "/decode/shmSize"),
        ("decode.flags.kv-cache=1", "kv-cache"),
        ("decode.flags.kv-dtype=int4", "/decode/flags/kv-dtype"),
        ("decode.flags.gpu-memory-utilization=1.5", "/decode/flags/gpu-memory-utilization"),
        ("decode.flags.speculate=ngrams", "/decode/flags/speculate"),
        ("decode.flags.grpc-port=1", "grpc-port"),
        ("decode.flags.ep=true", "decode.dp"),
        ("router.flags.api-key=visible", "api-key"),
        ("router.flags.disagg=always,prefill.replicas=0", "prefill.replicas"),
        ("router.service.httpPort=50051", "router.service.httpPort"),
        ("router.autoscaling.enabled=true,router.replicas=5", "router.autoscaling.maxReplicas"),
        ("prefill.autoscaling.enabled=true,prefill.replicas=0", "prefill.replicas"),
        ("decode.autoscaling.enabled=true,decode.gpus=1", "decode.autoscaling.metrics"),
        ("decode.autoscaling.enabled=true,decode.nodes=2,decode.tp=2", "decode.nodes"),
        ("env[0].name=SPLITSERVE_SERVICE_TLS_CA", "env sets SPLITSERVE_SERVICE_TLS_CA"),
        ("router.env[0].name=SPLITSERVE_HTTP_PORT", "router.env sets SPLITSERVE_HTTP_PORT"),
        ("decode.autoscaling.enabled=true,router.flags.gap-limit=1", "serviceMonitor.enabled"),
        ("decode.autoscaling.enabled=true,router.flags.switch-roles=always", "switch-roles"),
        ("keda.prometheus=http://p", "keda.prometheus needs"),
        ("diskCache.existingClaim=a", "diskCache.gb"),
        ("diskCache.gb=1,decode.flags.disk-cache=/a", "decode.flags.disk-cache"),
        ("secrets.tenants=a,router.allowAnonymous=true", "secrets.tenants"),
        ("secrets.apikey=a", "apikey"),
        ("secrets.apiKey=two words", "/secrets/apiKey"),
        ("secrets.apiKey.name=keys", "/secrets/apiKey"),
        ("image.repository=splitserve:latest", "/image/repository"),
        ("model=/models/a,revision=main", "Drop revision"),
        ("modelCache.size=1Gi,modelCache.existingClaim=a", "modelCache.size"),
        ("router.allowAnonymous=true,secrets.apiKey=a", "router.allowAnonymous"),
        ("router.env[0].name=SPLITSERVE_API_KEY", "Use secrets.apiKey"),
        ("modelCache.ephemeralSize=big", "/modelCache/ephemeralSize"),
        ("kvEvents.port=5557", "kvEvents.subscribers"),
        ("kvEvents.subscribers[0].ipBlock.cidr=::/0", "needs kvEvents.port"),
        ("kvEvents.port=9089,decode.dp=2,networkPolicy.enabled=false", "port 9090"),
        (
            "kvEvents.port=1,decode.flags.kv-events-port=2,networkPolicy.enabled=false",
            "Drop either",
        ),
        ("ingress.enabled=true", "ingress.host"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, named):
    result = run_helm("template", "llm", CHART, "--set=model=a/b", f"--set={setting}")
    assert result.returncode
    assert named in result.stderr


@pytest.mark.parametrize("file", VALUES_FILES, ids=lambda file: file.stem)
def test_the_command_line_accepts_what_each_pod_is_given(file):
    values = yaml.safe_load(file.read_text())
    for name, template in templates(render("--values", file)).items():
        settings, (role, _, node) = settings_of(template), name.partition("-node")
        assert settings.model == values["model"]
        # The command line would pass over a variable that it does not know.
        names = {variable["name"] for variable in template["spec"]["containers"][0]["env"]}
        unread = names - set(map(variable_name, type(settings).model_fields))
        assert not [name for name in unread if name.startswith("SPLITSERVE_")]
        assert template["spec"]["terminationGracePeriodSeconds"] > settings.drain_timeout
        if role != "router":
            assert (settings.pp, settings.node_rank) == (values[role].get("pp", 1), int(node or 0))
            assert settings.device == ("cuda" if values[role].get("gpus") else "cpu")
            assert template["spec"]["containers"][0]["image"].endswith(settings.device)


def test_flags_keep_their_values():
    flags = {"max-queue": 10**7, "verify-transfers": True, "deterministic": False}
    objects = render("--set=decode.flags.kv-cache-gb=0.5", model="a/b", decode={"flags": flags})
    settings = settings_of(templates(objects)["decode"])
    assert (settings.max_queue, settings.kv_cache_gb) == (10**7, 0.5)
    assert (settings.verify_transfers, settings.deterministic) == (True, False)


def test_adapters_and_their_modules_are_lists():
    adapters, modules = ("sql=/adapters/a,b", "chat=me/chat@v1"), ("q_proj", "experts")
    flags = {"router": {"lora": adapters}, "decode": {"lora-target-modules": modules}}
    pods = templates(render(model="a/b", **{role: {"flags": own} for role, own in flags.items()}))
    assert settings_of(pods["router"]).lora == adapters
    assert settings_of(pods["decode"]).lora_target_modules == modules


@pytest.mark.parametrize(
    "text", ["--tp=2", "$(POD_IP) $$ {{ .Release }}", "a: 'b\" #\n---\n- é<&>", "no", "1e3"]
)
def test_text_stays_text(text):
    key = "".join(character for character in text if "!" <= character <= "~")
    router = {"flags": {"served-model-name": text}, "podAnnotations": {"note": text}}
    objects = render(model=text, revision=text, secrets={"apiKey": key}, router=router)
    template = templates(objects)["router"]
    settings = settings_of(template)
    assert settings.model == settings.revision == settings.served_model_name == text
    assert template["metadata"]["annotations"]["note"] == text
    assert variables(objects)["router"]["SPLITSERVE_API_KEY"] == key


def test_a_secret_may_come_from_a_file(tmp_path):
    (tmp_path / "key").write_text("sesame\n")
    objects = render(f"--set-file=secrets.apiKey={tmp_path}/key", model="a/b")
    assert clean_secret(variables(objects)["router"]["SPLITSERVE_API_KEY"]) == "sesame"


def test_by_default_every_service_has_a_random_token_and_the_router_a_random_key():
    first, second = (variables(render(model="a/b", decode={"nodes": 2, "tp": 2})) for _ in range(2))
    key = first["router"]["SPLITSERVE_API_KEY"]
    assert first.pop("test") == {"API_KEY": key}
    [token] = {pod["SPLITSERVE_SERVICE_TOKEN"] for pod in first.values()}
    assert len({key, token, *second["router"].values()}) == 4
    assert min(len(key), len(token)) >= 32


def test_the_router_is_open_only_if_the_values_ask_for_that():
    pods = variables(render(model="a/b", router={"allowAnonymous": True}))
    assert (pods["router"].keys(), pods["test"]) == ({"SPLITSERVE_SERVICE_TOKEN"}, {})


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("revision=", ["llm-splitserve-api-key", "{.data.apiKey}", "(CNI) enforces them"]),
        ("secrets.apiKey.name=keys,secrets.apiKey.key=a.txt", [" keys ", r"{.data.a\.txt}"]),
        ("router.allowAnonymous=true,networkPolicy.enabled=false", ["no key", "any pod can"]),
    ],
)
def test_the_notes_say_how_to_read_the_key_and_what_rests_on_the_network(setting, said):
    output = helm("install", "llm", CHART, "--dry-run=client", f"--set=model=a/b,{setting}")
    notes = output.partition("\nNOTES:")[2]
    assert [words for words in said if words not in notes] == []


@pytest.mark.parametrize(
    ("setting", "router", "worker"),
    [
        ("revision=", "256Mi", "10Gi"),
        ("modelCache.ephemeralSize=80Gi", "256Mi", "80Gi"),
        ("decode.resources.requests.ephemeral-storage=1Gi", "256Mi", "1Gi"),
        ("decode.resources.limits.ephemeral-storage=1Gi", "256Mi", None),  # the limit is requested
        ("model=s3://a/b", "256Mi", "256Mi"),
        ("modelCache.size=1Gi", None, None),
    ],
)
def test_a_pod_requests_the_disk_that_its_downloads_take(setting, router, worker):
    pods = templates(render(f"--set={setting}", model="a/b"))
    resources = [pods[name]["spec"]["containers"][0]["resources"] for name in ("router", "decode")]
    assert [one["requests"].get("ephemeral-storage") for one in resources] == [router, worker]


def test_the_router_listens_on_both_families_and_a_worker_on_its_own_address():
    pods = templates(render(model="a/b", decode={"nodes": 2, "tp": 2}))
    with listen(settings_of(pods["router"]).host, 0, "--http-port") as listener:
        for loopback in ("127.0.0.1", "::1")[: 1 + has_ipv6_loopback()]:
            socket.create_connection((loopback, listener.getsockname()[1])).close()
    leader = settings_of(pods["decode-node0"], POD_IP="fd00::5", LEADER="fd00::5")
    assert (leader.host, split_address(leader.leader)) == ("fd00::5", ("fd00::5", 29500))


def test_kv_events_are_published_only_on_a_named_port_and_to_those_listed():
    assert settings_of(templates(render(model="a/b"))["decode"]).kv_events_port is None
    objects = render(
        "--values", EVERYTHING, "--set=router.flags.served-model-name=chat,decode.dp=2",
        serviceMonitor={"enabled": False}, alerts={"enabled": False},
    )  # fmt: skip
    [policy, _] = of_kind(objects, "NetworkPolicy")
    assert policy["spec"]["ingress"][1:] == [
        {
            "from": [{"podSelector": {"matchLabels": {"app": "llm-d"}}}],
            "ports": [{"port": 5557, "endPort": 5558}, {"port": 9090}],
        }
    ]
    for worker in ("prefill", "decode-node0"):
        settings = settings_of(templates(objects)[worker])
        assert (settings.kv_events_port, settings.served_model_name) == (5557, "chat")
        assert settings.metrics_port == 9090


def test_a_key_with_nothing_under_it_is_empty():
    def emptied(values):
        return {
            key: emptied(value) if value and key != "resources" else None
            for key, value in values.items()
            if isinstance(value, dict | list)
        }

    values = emptied(yaml.safe_load((CHART / "values.yaml").read_text()))
    values["serviceMonitor"]["enabled"] = True
    for template in templates(render(model="a/b", **values)).values():
        assert settings_of(template).model == "a/b"
        resources = template["spec"]["containers"][0]["resources"]
        assert resources == {"requests": {"ephemeral-storage": mock.ANY}}


def test_without_prefill_workers_the_router_looks_for_none():
    pods = templates(render(model="a/b", prefill={"replicas": 0}))
    assert pods.keys() == {"router", "decode"}
    assert settings_of(pods["router"]).prefill_workers == ()


@pytest.mark.parametrize(
    ("secret", "variable"),
    [("apiKey", "SPLITSERVE_API_KEY"), ("responseStore", "SPLITSERVE_RESPONSE_STORE")],
)
def test_a_secret_reaches_and_replaces_only_the_pods_that_read_it(secret, variable):
    before, after = (templates(render(model="a/b", secrets={secret: key})) for key in "xy")
    assert [name for name in before if before[name] != after[name]] == ["router"]
    assert [name for name, pod in after.items() if variable in str(pod)] == ["router"]


def test_only_the_releases_own_services_may_reach_its_workers():
    def labels(objects):
        pods = templates(objects) | {"test": of_kind(objects, "Pod")[0]}
        return {name: pod["metadata"]["labels"] for name, pod in pods.items()}

    values = {"model": "a/b", "decode": {"nodes": 2, "tp": 2}}
    objects = render(**values)
    ours, theirs = labels(objects), labels(render(release="other", **values))
    policies = [policy["spec"] for policy in of_kind(objects, "NetworkPolicy")]
    for worker in ("prefill", "decode-node0", "decode-node1"):
        [policy] = [policy for policy in policies if selects(policy["podSelector"], ours[worker])]
        [rule] = policy["ingress"]
        [peer] = rule["from"]
        assert (rule.keys(), peer.keys()) == ({"from"}, {"podSelector"})
        allowed = {name for name in ours if selects(peer["podSelector"], ours[name])}
        assert allowed == ours.keys() - {"test"}
        assert not any(selects(peer["podSelector"], other) for other in theirs.values())


def test_each_pod_has_one_owner_and_one_disruption_budget():
    objects = render("--values", EVERYTHING)
    for template in templates(objects).values():
        for kinds in (["Deployment", "StatefulSet"], ["PodDisruptionBudget"]):
            selectors = [manifest["spec"]["selector"] for manifest in of_kind(objects, *kinds)]
            assert sum(selects(one, template["metadata"]["labels"]) for one in selectors) == 1


def test_an_autoscaler_alone_sets_its_replicas():
    objects = render("--values", EVERYTHING)
    scalers = of_kind(objects, "HorizontalPodAutoscaler")
    owners = of_kind(objects, "Deployment", "StatefulSet")
    unset = {owner["metadata"]["name"] for owner in owners if "replicas" not in owner["spec"]}
    assert len(unset) == 2
    assert {scaler["spec"]["scaleTargetRef"]["name"] for scaler in scalers} == unset


def test_a_platform_mounts_what_its_flags_name_and_keda_finds_its_own_count(tmp_path):
    objects = render("--values", EXAMPLES / "platform.yaml", "--namespace=ml")
    pods, mounted = templates(objects), {}
    for name, pod in pods.items():
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        mounted[name] = {mount["mountPath"]: volumes[mount["name"]] for mount in mounts}
    tenants = settings_of(pods["router"]).tenants
    secret = mounted["router"][str(tenants.parent)]["secret"]
    assert (secret["secretName"], secret["items"][0]["path"]) == ("llm-tenants", tenants.name)
    claims = {one["metadata"]["name"]: one for one in of_kind(objects, "PersistentVolumeClaim")}
    for role in "prefill", "decode":
        settings = settings_of(pods[role])
        claim = mounted[role][str(settings.disk_cache)]["persistentVolumeClaim"]["claimName"]
        size = claims[claim]["spec"]["resources"]["requests"]["storage"]
        assert (settings.disk_cache_gb, size) == (500, "551Gi")
    [monitor] = of_kind(objects, "ServiceMonitor")
    assert monitor["spec"]["endpoints"][0]["authorization"]["credentials"]["key"] == "apiKey"

    counts = {("ml", "prefill", 0): 3, ("ml", "prefill", 1): 4, ("ml", "decode", 0): 5}
    labels = 'namespace="{}", service="llm-splitserve", role="{}", pod="{}"'.format
    series = [
        {"series": f"splitserve_desired_workers{{{labels(*key)}}}", "values": str(count)}
        for key, count in (counts | {("other", "decode", 0): 9}).items()
    ]
    scalers = [scaler["spec"] for scaler in of_kind(objects, "ScaledObject")]
    down = scalers[0]["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]
    assert down["policies"] == [{"type": "Percent", "value": 25, "periodSeconds": 60}]
    queries = [scaler["triggers"][0]["metadata"]["query"] for scaler in scalers]
    checks = [
        {"expr": query, "exp_samples": [{"labels": "{}", "value": count}]}
        for query, count in zip(queries, [4, 5], strict=True)
    ]
    test = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    subprocess.run(
        [require_program("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True
    )


def test_a_monitor_opens_the_workers_metrics_port_and_no_other():
    objects = render("--values", EVERYTHING, "--set=router.flags.served-model-name=chat")
    [policy, _] = of_kind(objects, "NetworkPolicy")
    [_, scrapes, _] = policy["spec"]["ingress"]
    for worker in ("prefill", "decode-node0"):
        settings = settings_of(templates(objects)[worker])
        assert scrapes["ports"] == [{"port": settings.metrics_port}]
        assert settings.served_model_name == "chat"


def test_the_service_monitor_reaches_the_metrics_of_the_routers_and_each_worker():
    objects = render("--values", EVERYTHING)
    [monitor] = [monitor["spec"] for monitor in of_kind(objects, "ServiceMonitor")]
    endpoints = {endpoint["port"]: endpoint for endpoint in monitor["endpoints"]}
    assert endpoints["http"]["params"] == {"workers": ["false"]}
    scraped = []
    for service, (name, pod) in product(of_kind(objects, "Service"), templates(objects).items()):
        labels, spec = pod["metadata"]["labels"], service["spec"]
        is_watched = selects(monitor["selector"], service["metadata"]["labels"])
        targets = [port["targetPort"] for port in spec["ports"] if port["name"] in endpoints]
        if is_watched and targets and spec["selector"].items() <= labels.items():
            scraped.append(name)
            [container], settings = pod["spec"]["containers"], settings_of(pod)
            [port] = [p["containerPort"] for p in container["ports"] if p["name"] in targets]
            assert port == (settings.http_port if name == "router" else settings.metrics_port)
    assert sorted(scraped) == ["decode-node0", "prefill", "router"]


def test_the_dashboard_survives_the_chart():
    [data] = [c["data"] for c in of_kind(render("--values", EVERYTHING), "ConfigMap")]
    [dashboard] = map(json.loads, data.values())
    assert dashboard["panels"] == json.loads((CHART / "files/dashboard.json").read_text())["panels"]


def test_each_alert_fires_for_trouble_in_its_own_release_alone(tmp_path):
    [rules] = of_kind(render("--values", EVERYTHING, "--namespace=ml"), "PrometheusRule")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
    alerts = {rule["alert"] for rule in rules["spec"]["groups"][0]["rules"]}
    # For each series, its values by the minute when all is well and when nothing is.
    series = {
        'workers{role="decode",state="ready",': ("1+0x30", "0+0x30"),
        'workers{role="decode",state="dead",': ("0+0x30", "1+0x30"),
        'requests_total{outcome="ok",': ("0+1000x30", "0+100x30"),
        'requests_total{outcome="failed",': ("0+1x30", "0+10x30"),
        'rejections_total{reason="overloaded",': ("0+1x30", "0+20x30"),
        'time_to_first_token_seconds_bucket{le="10",': ("0+99x30", "0+50x30"),
        'time_to_first_token_seconds_bucket{le="20",': ("0+100x30", "0+100x30"),
        'time_to_first_token_seconds_bucket{le="+Inf",': ("0+100x30", "0+100x30"),
        "failovers_total{": ("0+0x25 1+0x5", "0+1x30"),
        "worker_handoff_failures_total{": ("0+0x25 1+0x5", "0+1x30"),
        "worker_kv_blocks{": ("100+0x30", "100+0x30"),
        "worker_kv_blocks_held{": ("90+0x30", "99+0x30"),
        "worker_checksum_mismatches_total{": ("0+0x30", "0+0x25 1+0x5"),
    }

    def case(service, is_troubled, firing):
        labels = f'namespace="ml",service="{service}"}}'
        given = [
            {"series": f"splitserve_{name}{labels}", "values": values[is_troubled]}
            for name, values in series.items()
        ]
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "30m", "exp_samples": samples}
        return {"interval": "1m", "input_series": given, "promql_expr_test": [check]}

    cases = [
        case("llm-splitserve", False, []),
        case("llm-splitserve", True, alerts - {"SplitserveNoRouter"}),
        case("other-splitserve", True, ["SplitserveNoRouter"]),
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": cases}))
    for arguments in (
        ("check", "rules", "--lint-fatal", "rules.yaml", CHART / "files/alerts.yaml"),
        ("test", "rules", "test.yaml"),
    ):
        subprocess.run([require_program("promtool"), *arguments], cwd=tmp_path, check=True)


def test_the_schema_is_fresh():
    script = runpy.run_path(str(REPOSITORY / "scripts/generate_chart_schema.py"))
    fresh = script["TARGET"].read_text() == script["render"]()
    assert fresh, "the flags have changed: run `uv run scripts/generate_chart_schema.py`"


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("splitserve")
