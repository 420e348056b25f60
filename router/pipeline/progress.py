"""What a request has yielded so far, over all the workers that it has been on. It does no I/O.

Output is a function of the request, so a worker that is given the tokens already sent goes on
with exactly those that would have followed.
"""

from splitserve.common.checkpoint.identity import version_of
from splitserve.common.telemetry.draft_counts import summed
from splitserve.protos.v1.decode_pb2 import Choice, DecodeRequest, DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, Route
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.routing.types import Lengths, ReplicaProfile


class ReplyProgress:
    def __init__(self, request: DispatchRequest) -> None:
        self._request = request
        self.outputs: dict[int, list[int]] = {index: [] for index in range(request.n)}  # open ones
        self.failovers = 0
        self.migrations = 0
        self.is_recalled = False  # after it had answered
        self.is_out_of_room = False  # on the present worker, which has less than the first had
        self.numerics: str | None = None  # of the worker that sent the first token
        self._max_tokens = request.params.max_tokens
        self._scores = 0  # passed on
        self._scores_heard = 0  # from the present worker, which starts again from the first
        self._first_version = ""  # of the weights that it first answered under
        self._route = Route()
        self._route_is_news = False
        self._earlier: Route | None = None  # as it was when it came to the present worker
        self._brought: dict[int, int] = {}  # how many tokens each choice had by then
        self._worker_numerics, self._worker_max_tokens = "", 0  # of the present worker

    @property
    def has_begun(self) -> bool:
        return self.numerics is not None

    @property
    def has_answered(self) -> bool:
        """With a token or a score, after which only an update may change its weights."""
        return self.has_begun or bool(self._scores)

    @property
    def is_resumed(self) -> bool:
        return bool(self.failovers or self.migrations or self.is_recalled)

    @property
    def lead(self) -> int:
        """The choice that obtains the prompt's state."""
        return next(iter(self.outputs))

    @property
    def wanted_lengths(self) -> list[Lengths]:
        """What the next worker should have room for, and then what will do for a while."""
        generated = max(map(len, self.outputs.values()))
        # One that has all its tokens still needs a worker to say why it ended.
        generated = min(generated, max(0, self._max_tokens - 1))
        length = len(self._request.prompt) + generated
        images_end = max((image.stop for image in self._request.images), default=0)
        whole = Lengths(length, self._max_tokens - generated, images_end)
        some = Lengths(length, None, images_end)
        if not self._request.open_ended:
            return [whole]
        return [whole, some] if self.has_begun else [some]

    def next_call(self, worker: ReplicaProfile) -> DecodeRequest:
        """What to ask of the next worker."""
        self._scores_heard, self._earlier = 0, self._route if self.has_begun else None
        self._brought = {index: len(output) for index, output in self.outputs.items()}
        self.is_out_of_room = False
        if not self.has_answered:
            self._first_version = version_of(worker.weights)
        call = self._request.message()
        call.resumed = self.is_resumed
        del call.choices[:]
        call.choices.extend(Choice(index=i, output_token_ids=o) for i, o in self.outputs.items())
        # The default is all that fits, and this worker may have less room than the roomiest.
        room = min(self._max_tokens, worker.max_length - len(self._request.prompt))
        call.sampling.max_tokens = room
        call.sampling.min_tokens = min(call.sampling.min_tokens, room)
        if self.has_begun and room:
            call.sampling.ClearField("prompt_logprobs")
        self._worker_numerics, self._worker_max_tokens = worker.numerics, room
        return call

    def record(self, decoded: DecodeResponse) -> bool:
        """Makes it what the client is to see, and says whether anything is left of it."""
        if scores := len(decoded.prompt_logprobs):
            del decoded.prompt_logprobs[: self._scores - self._scores_heard]
            self._scores_heard += scores
            self._scores += len(decoded.prompt_logprobs)
            return bool(decoded.prompt_logprobs)
        if decoded.HasField("route"):
            self._route = self._whole_route(decoded.route)
            self._route_is_news = True
        has_less_room = self.has_begun and self._worker_max_tokens < self._max_tokens
        if has_less_room and decoded.finish_reason == FINISH_REASON_LENGTH:
            decoded.ClearField("finish_reason")
            self.is_out_of_room = decoded.choice in self.outputs
        is_news = (tokens := decoded.token_ids[:]) or decoded.finish_reason
        if not is_news or (output := self.outputs.get(decoded.choice)) is None:
            return False
        if not self.has_begun:
            self.numerics, self._max_tokens = self._worker_numerics, self._worker_max_tokens
        if self._route_is_news:
            decoded.route.CopyFrom(self._route)
            self._route_is_news = False
        output += tokens
        if decoded.finish_reason:
            del self.outputs[decoded.choice]
        return True

    def _whole_route(self, latest: Route) -> Route:
        """The prompt's part of it is that of the first worker."""
        route = Route()
        route.CopyFrom(self._earlier or latest)
        if self._earlier is not None:
            route.decode_worker, route.decode_dp_rank = latest.decode_worker, latest.decode_dp_rank
            route.preemptions += latest.preemptions
            route.recomputed_tokens += latest.recomputed_tokens
            route.drafted_tokens[:] = summed([route.drafted_tokens, latest.drafted_tokens])
            route.accepted_tokens[:] = summed([route.accepted_tokens, latest.accepted_tokens])
        elif self._scores:  # they may be older than its first token
            route.weight_version = self._first_version
        previous = route.weight_changes[-1] if route.weight_changes else route
        if (version := latest.weight_version) != previous.weight_version:
            for choice, position in self._brought.items():
                route.weight_changes.add(choice=choice, position=position, weight_version=version)
        route.failovers, route.migrations = self.failovers, self.migrations
        return route
