"""The failover state machine, against workers that are plain functions."""

import random
from collections import Counter

import pytest

from splitserve.common.base.errors import (
    OverloadedError,
    RecalledError,
    RequestError,
    UnavailableError,
)
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.params import SamplingParams
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.settings import FleetSettings
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.failover import (
    MAX_HOLD_SECONDS,
    MOST_REFUSALS,
    Available,
    EndAttempt,
    Failover,
    Place,
    ReleaseDonor,
    Steer,
    Wait,
)
from splitserve.router.routing.dispatcher import Dispatcher
from splitserve.router.routing.types import (
    Candidate,
    Decision,
    Hit,
    Load,
    RoutingRules,
    Speed,
)
from tests.support.routing import profile

PROMPT, LENGTH = [5] * 4, 6
SETTINGS = FleetSettings(model="m", decode_workers=["a:1"], max_failovers=2, failover_timeout=3)
LOST, NOBODY = UnavailableError("lost"), UnavailableError("nobody")


def replica(name, weights=b"ours", **changes):
    return Dispatcher(RoutingRules()).join(name, profile("decode", weights=weights, **changes))


def failover_of(n=1, scored=False, **fields):
    params = SamplingParams(LENGTH, prompt_logprobs=0 if scored else None)
    return Failover(DispatchRequest("id", PROMPT, params, n, **fields), SETTINGS)


def taken(failover):
    actions = list(failover.actions)
    failover.actions.clear()
    return actions


def place(failover, on, from_donor=False):
    decode, prefill, spare = (Candidate(n, on.profile, Speed(), Load(), Hit()) for n in "dps")
    failover.actions.clear()
    return failover.on_placed(on, Decision(decode, prefill, spare=spare), from_donor)


def preferred(failover, available):
    return [[one.name for one in pool] for _, pool in failover.candidates(available)]


def test_a_lost_stream_goes_on_with_its_weights_and_salt_and_by_preference_its_numerics():
    failover = failover_of(namespace=CacheNamespace(salt="s"))
    first, same, other = replica("first"), replica("same"), replica("other", numerics="x")
    assert place(failover, first).prefill.spare_address == "s"
    failover.on_response(DecodeResponse(token_ids=[7]))
    failover.on_call_failed(LOST, was_accepted=True)
    assert taken(failover) == [EndAttempt(LOST, "failover"), Place()]

    reserves = [replica("leaving"), replica("alien", b"theirs")]
    ours, theirs = (Available(w, [first, other, same], reserves) for w in (b"ours", b"theirs"))
    assert preferred(failover, ours) == [["same"], ["other", "same"], ["leaving"]]
    assert preferred(failover, theirs) == [[], [], ["leaving"]]
    assert failover.namespace(theirs) == CacheNamespace(b"ours", "s")
    call = place(failover, same)
    assert (call.resumed, call.choices[0].output_token_ids) == (True, [7])
    assert (call.prefill.address, call.prefill.spare_address) == ("p", "")


def test_a_recalled_stream_outwaits_a_hold_and_says_where_its_weights_changed():
    failover, held = failover_of(n=2), Available(b"new", is_updated=True, is_held=True)
    place(failover, replica("first"))
    failover.on_response(DecodeResponse(token_ids=[7, 8], route={"weight_version": "a"}))
    failover.on_call_failed(RecalledError(), was_accepted=True)
    assert taken(failover) == [EndAttempt(), Place()]
    for now in (0, 100 * SETTINGS.failover_timeout):
        failover.on_no_worker(now, NOBODY, held)
        assert taken(failover) == [Wait(MAX_HOLD_SECONDS - now)]

    new = replica("new", b"new")
    updated = Available(b"new", [new], [replica("old")], is_updated=True)
    assert preferred(failover, updated) == [["old"], ["new"], ["new"]]
    assert place(failover, new).resumed
    for choice in range(2):
        response = DecodeResponse(choice=choice, token_ids=[9], route={"weight_version": "b"})
        failover.on_response(response)
    changes = [(c.choice, c.position, c.weight_version) for c in response.route.weight_changes]
    assert (response.route.weight_version, changes) == ("a", [(0, 2, "b"), (1, 0, "b")])
    assert response.route.failovers == 0


def test_a_hold_has_an_end_and_the_usual_patience_begins_after_it():
    for later, available in (MAX_HOLD_SECONDS, Available(is_held=True)), (3, Available()):
        failover = failover_of()
        failover.on_no_worker(0, NOBODY, Available(is_held=True))
        failover.on_no_worker(50, NOBODY, available)
        assert isinstance(taken(failover)[-1], Wait)
        failover.on_no_worker(50 + later, NOBODY, available)
        assert isinstance(taken(failover)[-1], UnavailableError)


def test_a_leaving_worker_is_paused_only_if_there_is_a_successor_and_lends_until_all_arrive():
    failover, old, new = failover_of(n=2), replica("old"), replica("new")
    place(failover, old)
    failover.on_response(DecodeResponse(token_ids=[7]))
    failover.on_leaving(Available(b"ours", [replica("small", max_length=5)]))
    assert not failover.actions
    failover.on_leaving(Available(b"ours", [new]))
    failover.on_response(DecodeResponse(paused=True))
    assert taken(failover) == [Steer(pause=True), EndAttempt(None, "migration", True), Place()]

    call = place(failover, new, from_donor=True)
    assert (call.lender.address, call.prefill.address) == ("old", "")
    for choice, actions in [(0, []), (0, []), (1, [ReleaseDonor()])]:
        failover.on_response(DecodeResponse(choice=choice, token_ids=[7]))
        assert taken(failover) == actions


def test_a_dismissed_choice_is_stopped_once_and_is_neither_passed_on_nor_resumed():
    failover = failover_of(n=2)
    place(failover, replica("first"))
    failover.on_dismiss(0)
    failover.on_dismiss(0)
    assert taken(failover) == [Steer(dismissed=(0,))]
    assert not failover.on_response(DecodeResponse(token_ids=[7]))
    failover.on_call_failed(LOST, was_accepted=True)
    assert [choice.index for choice in place(failover, replica("second")).choices] == [1]


@pytest.mark.parametrize(
    ("deadline", "waits", "error"), [(None, [3, 1], UnavailableError), (11, [1], DeadlineError)]
)
def test_without_workers_it_waits_for_the_timeout_or_the_deadline(deadline, waits, error):
    failover = failover_of(deadline=deadline)
    taken(failover)
    for now in (10, 12, 13)[: len(waits) + 1]:
        failover.on_no_worker(now, NOBODY, Available())
    *waited, last = taken(failover)
    assert (waited, type(last)) == (list(map(Wait, waits)), error)


def token(weights, choice, position):
    return 1000 * len(weights) + 100 * choice + position


def whole_answer(call, weights, rng):
    """What a healthy worker would send: scores, then the choices' tokens in any interleaving."""
    if call.sampling.HasField("prompt_logprobs"):
        for at in range(1, len(PROMPT)):
            yield DecodeResponse(prompt_logprobs=[{"logprob": -token(weights, 0, at)}])
    sent, most = {c.index: len(c.output_token_ids) for c in call.choices}, call.sampling.max_tokens
    while sent:
        choice = rng.choice(list(sent))
        start, stop = sent[choice], min(most, sent[choice] + rng.randint(1, 3))
        sent[choice] = stop
        if stop == most:
            del sent[choice]
        yield DecodeResponse(
            choice=choice,
            token_ids=[token(weights, choice, at) for at in range(start, stop)],
            finish_reason=FINISH_REASON_LENGTH if stop == most else None,
        )


class Chaos:
    """Drives one request through workers that refuse, die, leave and change their weights."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.n, self.scored = rng.randint(1, 3), rng.random() < 0.3
        self.failover = failover_of(self.n, self.scored, open_ended=rng.random() < 0.5)
        self.trouble = rng.choice([0.05, 0.2, 0.6])
        self.replicas = [
            replica(
                str(number), rng.choice([b"a", b"a", b"bb"]), max_length=rng.choice([7, 99, 99])
            )
            for number in range(rng.randint(1, 7))
        ]
        self.now, self.seen = 0, Counter()
        self.tokens, self.scores = [[] for _ in range(self.n)], []
        self.ended, self.dismissed = set(), set()
        self.answer = self.error = self.room = None
        self.is_pausing = self.has_donor = False

    def run(self):
        failover = self.failover
        for _ in range(2000):
            if self.error or not failover.progress.outputs:
                return
            if failover.actions:
                self.perform(failover.actions.popleft())
            else:
                self.read()
        raise AssertionError("it never ends")

    def available(self):
        weights = b"bb" if self.rng.random() < self.trouble else b"a"
        alive = [one for one in self.replicas if self.rng.random() > self.trouble]
        ready = [one for one in alive if one.profile.weights == weights]
        return Available(weights, ready, [one for one in alive if one not in ready])

    def perform(self, action):
        match action:
            case Place():
                assert self.answer is None
                self.place()
            case Wait(seconds):
                assert seconds > 0
                self.now += min(1, seconds)
                self.failover.on_wait_over(has_new_reports=seconds >= 1)
            case Steer(_, pause):
                assert self.answer is not None
                self.is_pausing |= pause
            case EndAttempt(error, move):
                assert self.answer is not None
                assert not (move == "migration" and self.has_donor)
                self.has_donor |= move == "migration"
                self.answer, self.is_pausing = None, False
                self.seen[move or type(error)] += 1
            case ReleaseDonor():
                assert self.has_donor
                self.has_donor = False
            case RequestError():
                self.error = action

    def place(self):
        failover, rng = self.failover, self.rng
        for lengths, pool in failover.candidates(self.available()):
            if able := [one for one in pool if one.profile.can_generate(lengths)]:
                chosen = rng.choice(able)
                call = place(failover, chosen, self.has_donor and failover.progress.has_begun)
                self.answer = whole_answer(call, chosen.profile.weights, rng)
                self.max_tokens = call.sampling.max_tokens
                self.seen["attempts"] += 1
                if rng.random() < self.trouble:
                    failover.on_call_failed(rng.choice([OverloadedError("full"), LOST]), False)
                return
        failover.on_no_worker(self.now, NOBODY, Available())

    def read(self):
        failover, rng = self.failover, self.rng
        if rng.random() < self.trouble / 3:
            failover.on_call_failed(LOST, was_accepted=True)
        elif self.is_pausing and rng.random() < 0.5:
            assert not failover.on_response(DecodeResponse(paused=True))
        elif rng.random() < self.trouble / 2:
            failover.on_leaving(self.available())
        elif failover.on_response(response := next(self.answer)):
            self.receive(response)

    def receive(self, response):
        self.scores += [-entry.logprob for entry in response.prompt_logprobs]
        if response.prompt_logprobs:
            assert not any(self.tokens)
            return
        assert response.choice not in self.ended | self.dismissed
        self.room = self.room or self.max_tokens  # the first worker to answer sets the length
        self.tokens[response.choice] += response.token_ids
        if response.finish_reason:
            self.ended.add(response.choice)
        elif self.rng.random() < 0.1:
            self.dismissed.add(response.choice)
            self.failover.on_dismiss(response.choice)


def test_whatever_workers_do_each_token_comes_once_and_in_order_and_the_request_ends():
    reached = Counter()
    for seed in range(1500):
        (chaos := Chaos(seed)).run()
        heard = chaos.scores + [one for tokens in chaos.tokens for one in tokens]
        weights = b"x" * int(heard[0] // 1000) if heard else b""
        for choice, tokens in enumerate(chaos.tokens):
            assert tokens == [token(weights, choice, at) for at in range(len(tokens))], seed
            assert choice not in chaos.ended or len(tokens) == chaos.room, seed
        scores = [token(weights, 0, at) for at in range(1, len(PROMPT))] * chaos.scored
        assert chaos.scores == (scores if chaos.room else scores[: len(chaos.scores)]), seed
        assert chaos.error or chaos.ended | chaos.dismissed == set(range(chaos.n)), seed

        seen = chaos.seen
        legs = 1 + seen["failover"] + seen["migration"]
        assert seen["failover"] <= SETTINGS.max_failovers, seed
        assert seen[OverloadedError] <= legs * MOST_REFUSALS, seed
        assert chaos.now <= legs * SETTINGS.failover_timeout, seed
        # No worker is asked twice until the request has moved, or they have reported again.
        assert seen["attempts"] <= (legs + chaos.now) * len(chaos.replicas), seed
        reached.update([*seen, type(chaos.error).__name__])
    for case in ("failover", "migration", "NoneType", "OverloadedError", "UnavailableError"):
        assert reached[case] > 100
