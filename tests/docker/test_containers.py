"""Everything that needs the images. It is one file, so that one process builds them."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import grpc
import httpx
import pytest
import transformers
from packaging.utils import canonicalize_name

from splitserve.common.sampling.params import SamplingParams as EngineParams
from splitserve.protos.v1.inference_pb2 import GenerateRequest, SamplingParams
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.container_fleet import container_fleet, open_to_all
from tests.support.containers import (
    LOCKED_DOWN,
    Container,
    Router,
    docker,
    private_network,
    require_engine,
    unique_name,
)
from tests.support.engines import generate, make_engine
from tests.support.images import IMAGE_REPOSITORY, build, built_images, image_name
from tests.support.kubelet import Kubelet
from tests.support.kubernetes import CHART, EXAMPLES, control_plane, documents
from tests.support.load import Workload, under_load
from tests.support.partition import link_cut_after
from tests.support.processes import Process, assert_handed_off, patiently
from tests.support.programs import REPOSITORY, require_program

pytestmark = [pytest.mark.docker, pytest.mark.timeout(2400), pytest.mark.usefixtures("images")]


@pytest.fixture(scope="module")
def images(request, tmp_path_factory):
    """If any of the slow tests here is to run, all run on the images that a release publishes."""
    require_engine()
    selected = [test for test in request.session.items if test.path == request.path]
    as_released = any(test.get_closest_marker("slow") for test in selected)
    with built_images(tmp_path_factory.mktemp("index"), as_released):
        yield


@pytest.fixture(scope="module")
def dense(tiny, tmp_path_factory):
    return open_to_all(tiny, tmp_path_factory.mktemp("dense") / "model")


@pytest.fixture(scope="module")
def workload(dense):
    return Workload(dense, prompt_lengths=[1, 17, 90, 700], new_tokens=200)


def assert_serves(server, workload, transport="grpc"):
    """Containers share no memory, and these have no RDMA."""
    for number in range(len(workload.prompts)):
        assert_handed_off(workload.check(server, number), transport)
    server.wait_until_nothing_is_held()


def test_the_routers_image_has_no_torch_and_no_image_runs_as_root():
    packages = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    python = ("run", "--rm", "--network=none", "--entrypoint=python")
    installed = docker(*python, image_name("router"), "-c", packages).split()
    assert "splitserve" in installed
    assert not [name for name in installed if re.match("torch|nixl|nvidia|triton", name)]
    names = image_name("router"), image_name("cpu")
    assert docker("inspect", "--format={{.Config.User}}", *names).split() == ["65532:65532"] * 2


@pytest.mark.parametrize("variant", ["router", pytest.param("cpu", marks=pytest.mark.slow)])
def test_an_image_holds_the_pinned_versions(variant):
    code = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    python = ("run", "--rm", "--network=none", "--entrypoint=python")
    listed = map(str.split, docker(*python, image_name(variant), "-c", code).splitlines())
    installed = {f"{canonicalize_name(name)}=={at.partition('+')[0]}" for name, at in listed}
    pins = set(re.findall(r"^\S+==[^\s;]+", (REPOSITORY / "constraints.txt").read_text(), re.M))
    # A venv brings its own installers, and torch's build chooses its CUDA libraries.
    unpinned = r"(splitserve|pip|setuptools)==|cuda-|nvidia-"
    assert [package for package in installed - pins if not re.match(unpinned, package)] == []
    assert any(package.startswith("tokenizers==") for package in installed)


class TestOneFleet:
    """Each test leaves it with one worker of each role.

    It has NIXL read over TCP, which stands in for RDMA: a read that cannot be cancelled, on a link
    that can be cut.
    """

    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(dense):
        with container_fleet(dense, UCX_PROTO_EMULATION_ENABLE="y") as fleet:
            fleet.start_router()
            assert fleet.router.http.get("/health").status_code == 503
            # Enough requests for the cache to be bound by memory.
            fleet.start_worker("decode", "--max-running=4096")
            fleet.start_worker("prefill")
            fleet.settle()
            yield fleet

    def test_workers_that_start_after_the_router_give_the_single_process_tokens(
        self, fleet, workload
    ):
        assert_serves(fleet.router, workload, "nixl")
        assert all(worker["numerics"].startswith("native-") for worker in fleet.router.workers())

    def test_a_worker_sizes_itself_by_its_containers_limits(self, fleet):
        loaded = fleet.workers["decode"][0].wait_for(r"threads: (\d+), .*\((\S+) GiB\)")
        assert int(loaded[1]) == 1
        assert 0.4 < float(loaded[2]) < 0.4 * 2  # of 2 GiB, less what it uses already

    def test_scaling_to_three_and_back_and_replacing_every_worker_fails_no_request(
        self, fleet, workload
    ):
        """One test for both, as starting workers is what takes time."""

        def roll(*roles):
            with load.eased():
                started.extend(fleet.start_worker(role) for role in roles)
                ids = fleet.settle()
            load.wait_for_replies_from(itertools.chain(*ids.values()))
            for role in roles:
                fleet.stop_worker(role, fleet.workers[role][0])
            load.wait_for_replies_from(itertools.chain(*fleet.settle().values()))

        started = [*fleet.workers["decode"]]
        with under_load(fleet.router, workload) as load:
            roll("decode", "decode", "prefill")
            for _ in range(3):  # in the rare case that no request was on them just then
                if not any(route["migrations"] for route in load.routes):
                    roll("decode")
        assert any(route["migrations"] for route in load.routes)
        assert not any(route["failovers"] for route in load.routes)
        # No request was sent to a prefill worker that had gone.
        assert not [worker for worker in started if "as the handoff from" in worker.output]
        patiently(lambda: len(fleet.router.workers()) == 2)
        assert_serves(fleet.router, workload, "nixl")

    def test_a_link_cut_in_mid_transfer_fails_no_request(self, fleet, workload):
        [prefill], [decode] = fleet.workers.values()
        whole = workload.check(fleet.router, -1)["splitserve"]["transferred_bytes"]
        # Far more than the messages of a handoff, and half of its pages.
        with link_cut_after(whole // 2, decode, prefill) as lost_packets:
            assert workload.check(fleet.router, -1)["splitserve"]["prefill_worker"] is None
            assert lost_packets()
            [reader] = fleet.router.workers("decode")
            assert reader["blocks_held"], "the unfinished read's blocks are not in quarantine"
        # The rest of that read may land now, and must spoil nothing.
        patiently(lambda: workload.check(fleet.router, -1)["splitserve"]["transport"] == "nixl")
        assert_serves(fleet.router, workload, "nixl")


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", list(itertools.permutations(["router", "prefill", "decode"])), ids="-".join
)
def test_services_start_in_any_order(dense, workload, order):
    with container_fleet(dense) as fleet:
        fleet.start_in_order(order)
        fleet.settle()
        assert_serves(fleet.router, workload)


@pytest.mark.slow
def test_a_hybrid_goes_from_tp_2_in_two_containers_to_tp_1_with_the_router_last(tmp_path):
    saved = save_tiny_checkpoint(tmp_path / "saved", "nemotron_h")
    model = open_to_all(saved, tmp_path / "model")
    layout = ("--tp=2", "--nnodes=2", "--leader=leader:29500")
    with container_fleet(model) as fleet:
        decode = fleet.start_worker("decode")
        follower = fleet.start_node("prefill", *layout, "--node-rank=1")
        workload = Workload(model, prompt_lengths=[1, 17, 600], new_tokens=16)
        follower.wait_for("Waiting for the leader")
        for worker in (fleet.start_worker("prefill", *layout, aliases=["leader"]), decode):
            worker.wait_for("is serving on")
        fleet.start_router()
        fleet.settle()
        assert [worker["layout"]["tp"] for worker in fleet.router.workers()] == [2, 1]
        assert_serves(fleet.router, workload)


def cache_with(smollm, folder):
    """What /cache holds once the model has been downloaded."""
    repository = smollm.parents[1]
    hub = folder / "cache/huggingface/hub" / repository.name
    shutil.copytree(repository / "refs", hub / "refs")
    shutil.copytree(smollm, hub / "snapshots" / smollm.name)
    return open_to_all(folder / "cache", folder / "claim")


def streamed_over_grpc(router, prompt, new_tokens, key):
    sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    request = GenerateRequest(prompt=prompt, sampling=sampling)
    with grpc.insecure_channel(router.grpc) as channel:
        call = InferenceStub(channel).Generate
        messages = list(call(request, metadata=[("authorization", f"Bearer {key}")]))
    return [list(message.token_ids) for message in messages], messages[-1].route.transport


def streamed_over_http(router, prompt, new_tokens):
    with router.stream(prompt, max_tokens=new_tokens, return_token_ids=True) as response:
        events = [line for line in response.iter_lines() if line.startswith("data: {")]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    tokens = [choice["token_ids"] for chunk in chunks for choice in chunk["choices"]]
    return tokens, chunks[-1]["splitserve"]["transport"]


def test_the_charts_pods_stream_smollm_and_pass_their_probes(smollm, tmp_path):
    values = {
        "image": {"repository": IMAGE_REPOSITORY},
        "modelCache": {"existingClaim": "models"},
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "router": {"flags": {"disagg": "always"}},
        "decode": {"nodes": 2, "pp": 2},
        "serviceMonitor": {"enabled": True},
    }
    with private_network() as network:
        with control_plane(tmp_path) as cluster:
            cluster.define_operators_resources()
            namespace = cluster.namespace("restricted")
            for name in ("splitserve", "splitserve-grpc"):
                service = {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}
                namespace.create("services", service)
            namespace.helm(
                "install", "llm", CHART, "--values", EXAMPLES / "cpu.yaml", values=values
            )
            helm_test = documents(namespace.helm("get", "hooks", "llm"))[0]
            [monitor] = namespace.list("servicemonitors")
            manifests = namespace.wait_for_pods()
            claims = {"models": cache_with(smollm, tmp_path)}
            kubelet = Kubelet(namespace, network, tmp_path, claims)

        pods = [kubelet.run(manifest) for manifest in manifests]
        assert sorted(pod.spec["name"] for pod in pods) == ["decode", "decode", "prefill", "router"]
        for pod, probe in itertools.product(pods, ["startupProbe", "readinessProbe"]):
            patiently(lambda pod=pod, probe=probe: pod.passes(probe))

        [front] = [pod for pod in pods if pod.spec["name"] == "router"]
        key = docker("exec", front.container.name, "printenv", "SPLITSERVE_API_KEY")
        router = Router(front.container, api_key=key, host=front.address)
        patiently(lambda: router.ready("prefill"))
        tokenizer, engine = transformers.AutoTokenizer.from_pretrained(smollm), make_engine(smollm)
        for prompt, (pieces, transport) in {
            "The capital of France is": streamed_over_http(router, "The capital of France is", 12),
            "Three planets are": streamed_over_grpc(router, "Three planets are", 12, key),
        }.items():
            [alone] = generate(
                engine, [(tokenizer.encode(prompt), EngineParams(12, temperature=0))]
            )
            assert list(itertools.chain(*pieces)) == alone.tokens[-12:]
            assert len(pieces) > 1
            assert transport == "grpc"
        assert httpx.get(f"{router.url}/v1/models", trust_env=False).status_code == 401
        urls = [url for pod in pods for url in kubelet.scraped_urls(monitor["spec"], pod)]
        assert len(urls) == 3  # the router and two workers
        assert all("# TYPE" in httpx.get(url, trust_env=False, timeout=60).text for url in urls)

        test = kubelet.run(helm_test).container
        assert test.exit_status() == 0, test.output
        assert re.match(r"Three planets are \w", test.output)
        assert all(pod.passes("livenessProbe") for pod in pods)

        [leader] = [p for p in pods if "--node-rank=0" in p.spec["args"]]
        [follower] = [p for p in pods if "--node-rank=1" in p.spec["args"]]
        leader.container.signal("KILL")
        leader.container.exit_status()
        patiently(lambda: not front.passes("readinessProbe"))
        assert front.passes("livenessProbe")
        assert not follower.container.is_running or not follower.passes("livenessProbe")
        router.http.close()


@pytest.mark.slow
def test_compose_serves(dense, workload, tmp_path):
    override = {"services": {}}
    for service, variant in {"router": "router", "prefill": "cpu", "decode": "cpu"}.items():
        override["services"][service] = {
            "image": image_name(variant),
            "volumes": [f"{dense}:/model:ro"],
        }
    (tmp_path / "override.json").write_text(json.dumps(override))
    files = [f"--file={REPOSITORY}/compose.yaml", f"--file={tmp_path}/override.json"]
    command = [require_program("docker-compose"), f"--project-name={unique_name()}", *files]
    variables = {"MODEL": "/model", "HTTP_PORT": "0", "GRPC_PORT": "0", "SPLITSERVE_API_KEY": "k"}

    def compose(*arguments):
        environment = os.environ | variables
        return subprocess.check_output([*command, *arguments], env=environment, text=True).strip()

    try:
        compose("up", "--no-build", "--wait", "--wait-timeout=300")
        router = Router(Container(compose("ps", "--quiet", "router")), api_key="k")
        router.http.base_url = f"http://{compose('port', 'router', '8000')}"
        with router.http:
            patiently(lambda: router.ready("prefill"))
            assert_handed_off(workload.check(router, -1), "grpc")
        worker = Container(compose("ps", "--quiet", "decode")).address
        with (
            grpc.insecure_channel(f"{worker}:50051") as channel,
            pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
        ):
            WorkerStub(channel).Describe(DescribeRequest(), timeout=60)
    finally:
        print(compose("logs"))
        compose("down", "--volumes", "--timeout=0")


@pytest.mark.slow
def test_the_cuda_image_has_a_compiler_for_triton_and_serves_on_a_cpu(dense, workload):
    build(image_name("cuda"), "worker", DEVICE="cuda")
    check = "import shutil, torch, triton; assert torch.version.cuda and shutil.which('gcc')"
    docker("run", "--rm", *LOCKED_DOWN, "--entrypoint=python", image_name("cuda"), "-c", check)
    with container_fleet(dense) as fleet:
        fleet.start_in_order(["prefill", "decode", "router"], variant="cuda")
        fleet.settle()
        assert_serves(fleet.router, workload)


@pytest.mark.slow
def test_an_image_can_have_extras():
    build(image_name("extras"), "router", EXTRAS="s3 gcs")
    check = "import boto3, google.cloud.storage, runai_model_streamer_gcs.credentials.credentials"
    docker(
        "run", "--rm", "--network=none", "--entrypoint=python", image_name("extras"), "-c", check
    )


@pytest.mark.slow
def test_an_image_builds_from_a_folder_of_wheels(tmp_path):
    uv, name, wheels = require_program("uv"), image_name("wheels"), tmp_path / "wheels"
    (tmp_path / "excluded.txt").write_text("torch\nnixl\n")
    pins = tmp_path / "pins.txt"
    installer = re.search(r"uv==\S+", (REPOSITORY / "scripts/install_in_image.sh").read_text())[0]
    # The image's Python needs packages that a later patch release, as ours may be, does without.
    python = docker("run", "--rm", "--entrypoint=python", image_name("router"), "-V").split()[1]
    options = [f"--excludes={tmp_path}/excluded.txt", f"--python-version={python}", "-o", pins]
    for command in [
        [uv, "build", f"--out-dir={wheels}"],
        [uv, "pip", "compile", "pyproject.toml", *options],
        [uv, "tool", "run", "pip", "download", f"--dest={wheels}", "-r", pins, installer],
    ]:
        subprocess.run(command, cwd=REPOSITORY, check=True)
    serve = [sys.executable, "-u", "-m", "http.server", "--bind=127.0.0.1", "--directory"]
    with Process(wheels, 0, command=serve) as server:
        url = server.wait_for(r"\((http://\S+)\)")[1]
        build(name, "router", WHEELS=url)
        for wheel in wheels.glob("*.whl"):
            assert wheel.name in server.output
    assert "--decode-workers" in docker("run", "--rm", name, "router", "--help")
