"""The columns' connections, on real sockets between threads."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import distributed

from splitserve.common.base.errors import RankError
from splitserve.common.base.spans import Span
from splitserve.common.parallel.links import Links
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.spec.topology import Topology


def meshes(tp, pp=1, join_timeout=30, step_timeout=30):
    topology, store = Topology(tp, pp), distributed.HashStore()
    ranks = Span(0, topology.size)
    return [
        Mesh(one, ranks, "127.0.0.1", store, join_timeout, step_timeout)
        for one in topology.partitions
    ]


def on_each(function, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        return list(threads.map(function, *arguments))


def gather(links, column, sent):
    parts = [bytearray(part if n == column else len(part)) for n, part in enumerate(sent)]
    links.all_gather(column, list(map(memoryview, parts)))
    return parts


def test_each_stage_gathers_parts_of_any_size_one_after_another():
    """The largest does not fit a socket's buffers, so all must receive while they send."""
    rounds = [(3, 0, 5), (12 << 20, 9 << 20, 1), (1, 1, 1)]
    stages = [
        [[random.Random(f"{stage}{n}").randbytes(size) for n, size in enumerate(r)] for r in rounds]
        for stage in range(2)
    ]

    def run(mesh):
        links, partition = Links(mesh), mesh.partition
        return [gather(links, partition.column, sent) == sent for sent in stages[partition.stage]]

    assert on_each(run, meshes(3, 2)) == [[True] * 3] * 6


def test_a_silent_column_times_out_and_a_dead_one_fails():
    links = on_each(Links, meshes(2, step_timeout=0.05))
    with pytest.raises(TimeoutError, match=r"no answer in 0\.05 s"):
        gather(links[0], 0, [b"a", b"b"])
    links.pop()
    with pytest.raises(ConnectionError):
        gather(links[0], 0, [b"a", b"b"])


def test_only_the_key_from_the_rendezvous_joins():
    leader, follower = meshes(2, join_timeout=1)
    with ThreadPoolExecutor() as threads:
        joining = threads.submit(Links, leader)
        [(*address, _), _] = follower.exchange("links", ("", 0, bytes(16)), tuple[str, int, bytes])
        with socket.create_connection(tuple(address)) as stranger:
            stranger.sendall(b"not the right key")
            with pytest.raises(RankError, match="rank 0 could not join its columns"):
                joining.result()
