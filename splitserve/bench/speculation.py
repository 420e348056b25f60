"""`splitserve bench speculation`: each proposer's gain in decode, and its cost in prefill.

The engines run in this process, and take turns several times a second, as a machine's speed drifts.
"""

import logging
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Literal

from splitserve.bench.settings import SpeculationSettings
from splitserve.common.base.errors import FatalError, StartupError
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loading import load_engine
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence
from splitserve.figures import spread, table
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel

logger = logging.getLogger(__name__)

Task = Literal["copy", "chat"]

_TURN_SECONDS = 0.2
_COPIED_WORDS = 90
_SUBJECTS = [
    "the sea", "learning a language", "city gardens", "the printing press", "sleep", "volcanoes",
    "friendship", "chess", "baking bread", "old maps", "bees", "jazz", "trains", "winter",
    "libraries", "the moon", "bridges",
]  # fmt: skip
_COLUMNS = ["Task", "Streams", "Proposer", "Tokens/s", "Decode speed", "Accepted", "Prefill time"]


@dataclass(slots=True)
class _Run:
    engine: Engine
    sequences: list[Sequence]
    prefill_seconds: float = 0
    decode_seconds: float = 0
    decoded: int = 0

    @property
    def generated(self) -> int:
        return sum(sequence.generated for sequence in self.sequences)

    def take_turn(self) -> None:
        stop = time.perf_counter() + _TURN_SECONDS
        while (started := time.perf_counter()) < stop and self.is_open:
            before = self.generated
            if self.engine.step().computes_prompts:
                self.prefill_seconds += time.perf_counter() - started
            else:
                self.decode_seconds += time.perf_counter() - started
                self.decoded += self.generated - before

    @property
    def is_open(self) -> bool:
        return not all(sequence.finished for sequence in self.sequences)


def compare_proposers(settings: SpeculationSettings) -> None:
    model = ServedModel.load(ServingSettings(model=settings.model, revision=settings.revision))
    proposers = [None, "ngram", *([settings.speculate] if settings.speculate else [])]
    engines = [_load(settings, proposer) for proposer in proposers]
    workloads: list[tuple[Task, int]] = [("copy", 1), ("chat", 1), ("chat", settings.streams)]
    rows: list[list[object]] = []
    for task, streams in workloads:
        rounds = []
        for number in range(settings.rounds):
            logger.info("%s, streams: %d, round %d", task, streams, number + 1)
            numbers = range(number * streams, (number + 1) * streams)
            requests = [_request(model, task, n, settings.output_tokens) for n in numbers]
            rounds.append(_race(engines, requests, salt=f"{task} {streams} {number}"))
        for index, proposer in enumerate(proposers):
            figures = _figures([runs[index] for runs in rounds], [runs[0] for runs in rounds])
            rows.append([task, streams, (proposer or "none").partition(":")[0], *figures])
    print(f"\n{settings.model}: median (range) of {settings.rounds} rounds.\n")
    print(table(_COLUMNS, rows))


def _load(settings: SpeculationSettings, proposer: str | None) -> Engine:
    model = settings.model_dump(include={"model", "revision"})
    return load_engine(
        EngineSettings(
            **model,
            speculate=proposer,
            deterministic=True,
            max_running=settings.streams,
            gpu_memory_utilization=0.3,
        )
    )


def _request(
    model: ServedModel, task: Task, number: int, tokens: int
) -> tuple[list[int], SamplingParams]:
    if model.chat_template is None:
        raise StartupError("this benchmark chats. Use a model with a chat template.")
    if task == "copy":
        texts = [text.split() for text in dict.fromkeys(topics.values())]
        long_enough = [words for words in texts if len(words) > _COPIED_WORDS]
        passage = " ".join(long_enough[number % len(long_enough)][:_COPIED_WORDS])
        question = f"{passage}\n\nRepeat the text above, word for word."
    else:
        question = f"What do you find most interesting about {_SUBJECTS[number % len(_SUBJECTS)]}?"
    text = model.chat_template.render(Conversation([{"role": "user", "content": question}]))
    temperature = 0 if task == "copy" else 0.7
    params = SamplingParams(tokens, temperature, seed=number, stop_token_ids=model.eos_ids)
    return model.tokenizer.encode(text, add_special_tokens=False), params


def _race(
    engines: list[Engine], requests: list[tuple[list[int], SamplingParams]], salt: str
) -> list[_Run]:
    salted = [EngineRequest(*request, CacheNamespace(salt=salt)) for request in requests]
    runs = [_Run(engine, list(map(Sequence, salted))) for engine in engines]
    for run in runs:
        for sequence in run.sequences:
            run.engine.add(sequence)
    while open_runs := [run for run in runs if run.is_open]:
        min(open_runs, key=lambda run: run.generated).take_turn()
    if len({str([sequence.tokens for sequence in run.sequences]) for run in runs}) > 1:
        raise FatalError("speculation changed the output.")
    if not all(run.decoded for run in runs):
        raise FatalError("the replies were too short to measure. Raise --output-tokens.")
    return runs


def _figures(runs: list[_Run], plain: list[_Run]) -> list[str]:
    speeds, usual = ([run.decoded / run.decode_seconds for run in side] for side in (runs, plain))
    counts = [sequence.counters.drafts for run in runs for sequence in run.sequences]
    drafted, accepted = sum(sum(c.drafted) for c in counts), sum(sum(c.accepted) for c in counts)
    prefills = [a.prefill_seconds / b.prefill_seconds for a, b in zip(runs, plain, strict=True)]
    return [
        spread(speeds, ".0f"),
        spread([a / b for a, b in zip(speeds, usual, strict=True)], ".2f"),
        f"{accepted} of {drafted}",
        spread(prefills, ".2f"),
    ]
