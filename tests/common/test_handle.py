"""What a service can ask of the engine, and what it hears back."""

from dataclasses import replace

import pytest

from splitserve.common.base.tasks import alongside
from splitserve.common.engine.events import Computed, NewTokens, Paused, PromptScores
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest, ExportOptions, RemoteState
from tests.support.engines import make_engine, random_prompt, samples_of
from tests.support.services import soon

pytestmark = pytest.mark.anyio
PROMPT, PARAMS = random_prompt(0, 40), SamplingParams(30, seed=1, logprobs=0)
THREE = {0: [], 1: [], 2: []}


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny, max_batch_tokens=20, max_running=2)


@pytest.fixture
async def loop(engine):
    loop = EngineLoop(engine, 60, 60)
    loop.evict_all()
    async with alongside(loop.run()):
        yield loop
        await soon(lambda: not any(pool.held for pool in loop.stats().pools))
    assert (loop.stats().running, loop.stats().waiting) == (0, 0)


async def reply_to(loop, request):
    with loop.submit(request) as handle:
        return await samples_of(handle)


async def test_a_late_reader_gets_everything_in_order_and_in_bounded_events(loop, monkeypatch):
    request = EngineRequest(PROMPT, replace(PARAMS, prompt_logprobs=0))
    [expected] = await reply_to(loop, request)
    monkeypatch.setattr("splitserve.common.engine.handle._TOKENS_PER_EVENT", 25)
    with loop.submit(request) as handle:
        await handle.first_token()
        await soon(lambda: not loop.stats().running)
        events = list(handle.events())
    assert list(map(type, events)) == [PromptScores] * 2 + [NewTokens] * 2
    assert [score.token for event in events[:2] for score in event.scores] == PROMPT[1:]
    assert [event.samples for event in events[2:]] == [expected[:25], expected[25:]]
    assert [event.finish_reason for event in events[2:]] == [None, "length"]


async def test_news_that_comes_while_a_reader_is_between_two_choices_is_not_lost(loop):
    with loop.submit(EngineRequest(PROMPT, PARAMS, choices={0: [], 1: []})) as handle:
        await handle.first_token()
        first = next(events := handle.events())
        await soon(lambda: not loop.stats().running)
        rest = list(events)
    assert len(first.samples) < PARAMS.max_tokens
    assert None not in rest


@pytest.mark.parametrize("cancelled", THREE)
async def test_cancelling_a_choice_changes_no_other(loop, cancelled):
    expected = await reply_to(loop, request := EngineRequest(PROMPT, PARAMS, choices=THREE))
    with loop.submit(request) as handle:
        handle.cancel(cancelled)
        expected[cancelled] = []
        assert await samples_of(handle) == expected


async def test_a_paused_request_goes_on_from_where_it_was_parked(loop):
    expected = await reply_to(loop, request := EngineRequest(PROMPT, PARAMS, choices=THREE))
    with loop.submit(request) as handle:
        await handle.first_token()
        handle.pause()
        *events, last = [event async for event in handle]
    assert last == Paused()
    given = {c: [s.token for e in events if e.choice == c for s in e.samples] for c in THREE}
    rest = await reply_to(loop, replace(request, choices=given, resumed=True))
    assert all(rest)
    assert rest == [samples[len(given[c]) :] for c, samples in enumerate(expected)]


async def test_a_pause_is_over_once_a_suspension_has_parked_the_prompt(loop):
    with loop.submit(EngineRequest(PROMPT * 3, PARAMS)) as handle:
        await handle.admitted()
        handle.pause()
        loop.set_suspended(True)
        await soon(lambda: not loop.stats().running)
        loop.set_suspended(False)
        assert next(handle.events()) == Paused()


async def test_a_choice_that_ended_on_another_worker_only_says_why(loop):
    request = EngineRequest(PROMPT, replace(PARAMS, stop_token_ids=frozenset([7])))
    steps = loop.stats().steps
    with loop.submit(replace(request, choices={3: [5, 7], 4: [5] * 30})) as handle:
        ends = [(event.choice, event.samples, event.finish_reason) async for event in handle]
    assert (ends, loop.stats().steps) == ([(3, [], "stop"), (4, [], "length")], steps)


async def test_an_abandoned_handoff_is_retried_or_computed_here(loop):
    with loop.submit(EngineRequest(PROMPT, PARAMS, remote=RemoteState("always"))) as handle:
        (await handle.admitted()).abandon(retry=True)
        (await handle.admitted()).abandon()
        assert await handle.admitted() is None
        assert await samples_of(handle) == await reply_to(loop, EngineRequest(PROMPT, PARAMS))


async def test_an_export_is_announced_in_whole_blocks_and_held_to_the_end_of_its_block(loop):
    request = EngineRequest(PROMPT, None, export=ExportOptions(first_missing=5))
    with loop.submit(request) as handle:
        events = [event async for event in handle]
        assert loop.stats().pools[0].held == 3
    assert all(isinstance(event, Computed) for event in events)
    spans = [event.loan.extents[0].tokens for event in events]
    assert [token for span in spans for token in span] == list(range(5, 40))
    assert all(span.stop % 16 == 0 for span in spans[:-1])
    assert [bool(event.logits) for event in events] == [False] * (len(events) - 1) + [True]
