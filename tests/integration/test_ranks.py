"""A worker of several processes starts as one, and fails as one."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import flip_one_bit
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.owners import NIXL_OVER_TCP
from tests.support.processes import (
    COMMAND,
    Process,
    assert_handed_off,
    eventually,
    free_port,
    run_command,
    up,
)
from tests.support.programs import require_program
from tests.support.workers import (
    WorkerProcess,
    outputs_of_sequences,
)

REQUESTS = [(random_prompt(0, 70), SamplingParams(max_tokens=12, temperature=0, logprobs=0))]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("layout", "rank", "number", "status", "reason"),
    [
        ("--tp 2", 1, signal.SIGKILL, 1, "error: rank 1 has stopped"),
        ("--pp 2", 1, signal.SIGSTOP, 1, "error: rank 1 was silent for 4 s"),
        ("--tp 2", 0, signal.SIGKILL, -signal.SIGKILL, ""),
        ("--pp 2", 0, signal.SIGTERM, 0, ""),
    ],
)
def test_when_one_rank_dies_or_hangs_all_of_them_exit(tiny, layout, rank, number, status, reason):
    with WorkerProcess("decode", tiny, f"{layout} --peer-timeout 4") as worker:
        pids = list(worker.describe().pids)
        os.kill(pids[rank], number)
        assert worker.popen.wait(60) == status
        eventually(lambda: all(map(is_gone, pids)))
        assert reason in worker.output
        assert "Traceback" not in worker.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("up --decode-pp 4", "--decode-pp 4 needs 4 layers, and this model has 3."),
        ("up --decode-pp 5", "Use --decode-tp 6 or less and --decode-pp 3 or less."),
        ("up --tp 7", "--tp 7 needs 7 query heads, and this model has 6. Use --tp 6 or less"),
        ("prefill --grpc-port 0 --tp 7", "--tp 7 needs 7 query heads"),
        ("plan --prefill-tp 7", "--prefill-tp 7 needs 7 query heads"),
        ("up --dp 2 --ep", "--ep needs a model with experts"),
    ],
)  # fmt: skip
def test_a_layout_that_the_model_cannot_take_is_refused_with_those_that_work(
    tiny, arguments, message
):
    free_ports = {"SPLITSERVE_HTTP_PORT": "0", "SPLITSERVE_GRPC_PORT": "0"}
    result = run_command(*arguments.split(), tiny, env=free_ports)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_up_leaves_no_rank_behind_even_one_that_is_stopped(tiny):
    with up(tiny, "--prefill", "0", "--pp", "2", "--kv-cache-gb", "0.01") as server:
        pids = server.workers()[0]["pids"]
        os.kill(pids[1], signal.SIGSTOP)
    assert all(map(is_gone, pids))


def node(model, number, leader, flags="", **options):
    where = f"--nnodes 2 --node-rank {number} --leader {leader}"
    return WorkerProcess("prefill", model, f"--tp 2 {where} {flags}", **options)


def test_nodes_that_differ_do_not_form_a_worker(tiny, tmp_path):
    leader = f"127.0.0.1:{free_port()}"
    with node(tiny, 0, leader) as first:
        with node(tiny, 1, leader, "--block-size 8") as second:
            second.wait_for("error: --block-size is 8 here and 16 on the leader")
        with node(tiny, 1, leader, "--lora-target-modules q_proj") as second:
            second.wait_for("error: --lora-target-modules is q_proj here and all on the leader")
        with node(flip_one_bit(shutil.copytree(tiny, tmp_path / "other")), 1, leader) as second:
            for one in (first, second):
                one.wait_for("error: .*ranks 0 and 1 differ in their weights")
                assert one.popen.wait(60) == 1


def test_a_node_does_not_wait_forever_for_the_others(tiny):
    with (
        node(tiny, 0, f"127.0.0.1:{free_port()}", "--join-timeout 1") as first,
        node(tiny, 1, f"127.0.0.1:{free_port()}", "--join-timeout 1") as second,
    ):
        first.wait_for(r"error: ranks \[1\] were not there after 1 s")
        second.wait_for("error: cannot reach the leader")


def test_every_socket_of_a_local_worker_is_on_loopback(tiny):
    with WorkerProcess("prefill", tiny, "--tp 2") as worker:
        sockets = [
            s for pid in worker.describe().pids for s in psutil.Process(pid).net_connections()
        ]
    listening = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    assert len(listening) >= 7  # the rendezvous, and each rank's gloo, ZMQ and gRPC
    assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}


@pytest.fixture
def two_hosts():
    """Command prefixes for two network namespaces that only a veth pair joins."""
    unshare, nsenter, ip = map(require_program, ["unshare", "nsenter", "ip"])
    # UCX looks for network devices in /sys.
    hold = [
        "--net",
        "--mount",
        "sh",
        "-c",
        "mount -t sysfs sysfs /sys && echo held && exec sleep 900",
    ]

    def enter(holder):
        holder.wait_for("held")
        return [
            nsenter,
            f"--target={holder.popen.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
        ]

    def state_of_wire(holder):
        return Path(f"/proc/{holder.popen.pid}/root/sys/class/net/wire/operstate").read_text()

    with (
        Process(*hold, command=[unshare, "--map-root-user"]) as first,
        Process(*hold, command=[*enter(first), unshare]) as second,
    ):
        hosts = enter(first), enter(second)
        pair = f"link add name wire type veth peer name wire netns {second.popen.pid}"
        subprocess.run([*hosts[0], ip, *pair.split()], check=True)
        for number, host in enumerate(hosts, 1):
            for step in (
                f"addr add 10.99.0.{number}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run([*host, ip, *step.split()], check=True)
        # The kernel takes up to a second to mark a link as running, and UCX skips one that is not.
        eventually(lambda: state_of_wire(first) == state_of_wire(second) == "up\n")
        yield hosts


CLIENT = """
import sys, urllib.request
body = sys.argv[2].encode()
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(sys.argv[1] + "/v1/completions", body, timeout=120).read().decode())
"""


def test_a_worker_whose_ranks_are_in_two_network_namespaces_serves(tiny, two_hosts):
    over_tcp = NIXL_OVER_TCP | {"UCX_NET_DEVICES": "all", "SPLITSERVE_SERVICE_TOKEN": "sesame"}
    here, there = ({"command": [*host, *COMMAND], "env": over_tcp} for host in two_hosts)
    leader, prompt = "10.99.0.1:29500", REQUESTS[0][0]
    with (
        node(tiny, 1, leader, "--peer-timeout 5", **there) as second,
        node(tiny, 0, leader, "--host 10.99.0.1 --peer-timeout 5", **here) as first,
        WorkerProcess("decode", tiny, "--host 10.99.0.1 --verify-transfers", **here) as decode,
    ):
        workers = [
            "--prefill-workers",
            first.worker_address(),
            "--decode-workers",
            decode.worker_address(),
        ]
        with Process("router", tiny, *workers, **here) as router:
            url = router.wait_for(r"Serving HTTP on (\S+)")[1]
            body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 0}
            body |= {"ignore_eos": True, "return_token_ids": True}
            client = [*two_hosts[0], sys.executable, "-c", CLIENT, url, json.dumps(body)]
            reply = json.loads(subprocess.run(client, capture_output=True, check=True).stdout)
        assert_handed_off(reply)
        [choice] = reply["choices"]
        expected = outputs_of_sequences(generate(make_engine(tiny), REQUESTS))
        assert [(choice["token_ids"], choice["logprobs"]["token_logprobs"])] == expected

        subprocess.run([*two_hosts[1], "ip", "link", "set", "wire", "down"], check=True)
        for one in (first, second):
            assert one.popen.wait(60) == 1
            assert "was silent for 5 s" in one.output


def test_workers_with_different_weights_exchange_nothing_and_say_why(tiny, tmp_path):
    other = flip_one_bit(shutil.copytree(tiny, tmp_path / "other"))
    with WorkerProcess("prefill", other) as prefill, WorkerProcess("decode", tiny) as decode:
        [reply] = decode.generate(REQUESTS, prefill)
        assert (len(reply.token_ids), reply.route.transferred_bytes) == (12, 0)
        assert all("they differ in weights." in worker.output for worker in (prefill, decode))
