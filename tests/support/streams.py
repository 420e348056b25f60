"""Streamed requests that run in the background, for tests that act while they do."""

import json
import threading
from collections import defaultdict

import grpc
import httpx

from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from tests.support.processes import channel_to, eventually


class Stream(threading.Thread):
    def __init__(self, server, cancel_after=None, spare=None, **body):
        """If the server is lost, it goes on at the `spare` one."""
        super().__init__(daemon=True)
        self._spare, self._point, self.has_resumed = spare, "", False
        self._server, self._body, self._cancel_after = server, body, cancel_after
        self._choices, self._failure = defaultdict(lambda: defaultdict(list)), "it never ended"
        self.chunks, self.route = 0, None
        self.start()

    def run(self):
        try:
            self._read(self._server)
        except httpx.TransportError:
            self.has_resumed = self.chunks > 0
            self._read(self._spare)

    def _read(self, server):
        headers = {"Last-Event-ID": self._point}
        with server.stream(return_token_ids=True, headers=headers, **self._body) as response:
            for line in filter(None, response.iter_lines()):
                if line == "data: [DONE]" or self.chunks == self._cancel_after:
                    self._failure = None
                    return
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    self._failure = chunk
                    return
                self._point = chunk["resume_point"]
                self._take(chunk)

    def _take(self, chunk):
        for part in chunk["choices"]:
            choice = self._choices[part["index"]]
            choice["tokens"] += part["token_ids"]
            choice["text"] += part["text"]
            choice["logprobs"] += (part["logprobs"] or {}).get("token_logprobs", [])
            choice["finish"] += filter(None, [part["finish_reason"]])
        self.chunks, self.route = self.chunks + 1, chunk.get("splitserve")

    def output(self):
        """Waits for the end, and fails if the request did."""
        self.join(300)
        assert self._failure is None, self._failure
        return [dict(choice) for _, choice in sorted(self._choices.items())]


def under_way(streams):
    eventually(lambda: all(stream.chunks for stream in streams), timeout=180)
    return streams


def describe(address):
    """What a worker says now, where the router's view may be a second old."""
    with channel_to(address) as channel:
        return WorkerStub(channel).Describe(DescribeRequest(), timeout=60)


def control(server, worker, action, **body):
    response = server.http.post(f"/v1/workers/{worker['id']}/{action}", json=body or None)
    assert response.status_code in (200, 202), response.text
    return response.json()


def all_ready(server, role=None):
    def ready():
        workers = server.workers(role)
        punctual = (w["state"] == "ready" and w["problem"] != "is late" for w in workers)
        return all(punctual) and all(map(_answers, workers)) and workers

    return eventually(ready, timeout=240)


def _answers(worker):
    try:
        info = describe(worker["address"])
    except grpc.RpcError:
        return False
    return info.id == worker["id"] and not info.phase
