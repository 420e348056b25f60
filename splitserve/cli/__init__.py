"""The `splitserve` command."""

import argparse
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from splitserve.bench.peers.settings import (
    AdaptersSettings,
    FamiliesSettings,
    ImagesSettings,
    PeersSettings,
    UpdatesSettings,
)
from splitserve.bench.settings import (
    DecisionsSettings,
    DiskSettings,
    FairnessSettings,
    FaultsSettings,
    HostSettings,
    KernelsSettings,
    PerplexitySettings,
    RolesSettings,
    RoutingSettings,
    SpeculationSettings,
    StreamsSettings,
    TenantsSettings,
    TransferSettings,
    UpkeepSettings,
)
from splitserve.chat import ChatSettings, chat
from splitserve.cli import commands, vllm_flags
from splitserve.cli.flags import add_flags, read_settings
from splitserve.cli.redaction import without_secrets, without_values
from splitserve.common.base.errors import FatalError, RequestError
from splitserve.common.base.resources import raise_open_file_limit
from splitserve.common.config.settings import (
    EncoderSettings,
    RankSettings,
    Settings,
    WorkerSettings,
)
from splitserve.doctor.settings import DoctorSettings
from splitserve.dynamo.settings import DynamoSettings
from splitserve.load.settings import ServeSettings
from splitserve.plan import PlanSettings
from splitserve.router.core.settings import RouterSettings
from splitserve.sizing.settings import SizeSettings, StepsSettings
from splitserve.supervisor.lifeline import lifeline
from splitserve.supervisor.settings import StackSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Command:
    help: str
    schema: type[Settings]
    run: Callable[[Any], None]


def _benchmark(help: str, schema: type[Settings], function: str) -> Command:
    return Command(help, schema, partial(commands.benchmark, function))


COMMANDS = {
    "up": Command("Start a router and its workers on this machine.", StackSettings, commands.up),
    "serve": Command(
        "As `up`, with the flags of `vllm serve` too.", vllm_flags.VllmServeSettings, commands.up
    ),
    "router": Command("Start a router.", RouterSettings, commands.router),
    "encode": Command("Start an encoder of images.", EncoderSettings, commands.encoder),
    "prefill": Command(
        "Start a prefill worker.", WorkerSettings, partial(commands.worker, "prefill")
    ),
    "decode": Command("Start a decode worker.", WorkerSettings, partial(commands.worker, "decode")),
    "dynamo": Command("Start a worker under NVIDIA Dynamo.", DynamoSettings, commands.dynamo),
    "chat": Command("Chat with a running server in the terminal.", ChatSettings, chat),
    "plan": Command("Show a layout's memory and its handoff.", PlanSettings, commands.plan),
    "doctor": Command(
        "Examine this machine, or workers and their links.", DoctorSettings, commands.doctor
    ),
    "size": Command("Find the smallest fleet that serves a load.", SizeSettings, commands.size),
}
_RANK = Command("One rank of a worker. Its node starts it.", RankSettings, commands.rank)
BENCHMARKS = {
    "serve": _benchmark(
        "Put a load on a running server.", ServeSettings, "load.serve:measure_serving"
    ),
    "steps": _benchmark(
        "Time a layout's steps, for `size`.", StepsSettings, "sizing.measure:measure_steps"
    ),
    "peers": _benchmark(
        "Race other servers on this machine.", PeersSettings, "bench.peers.compare:compare"
    ),
    "families": _benchmark(
        "Race random hybrids, a mixture of experts and a Gemma.",
        FamiliesSettings,
        "bench.families:compare_families",
    ),
    "adapters": _benchmark(
        "Measure what LoRA adapters cost.", AdaptersSettings, "bench.adapters:measure_adapters"
    ),
    "updates": _benchmark(
        "Measure the pause when the weights change.",
        UpdatesSettings,
        "bench.updates:measure_updates",
    ),
    "images": _benchmark(
        "Time an image's first token, and what it costs other streams.",
        ImagesSettings,
        "bench.images:measure_images",
    ),
    "kernels": _benchmark(
        "Time each op, and a whole model.",
        KernelsSettings,
        "bench.one_stream:measure_ops_and_model",
    ),
    "sparse": _benchmark(
        "Compare a step of sparse attention with a dense one.",
        KernelsSettings,
        "bench.sparse:compare_with_dense",
    ),
    "host": _benchmark(
        "Time what a decode step costs the host, beside the model.",
        HostSettings,
        "bench.host:measure_host_time",
    ),
    "transfer": _benchmark(
        "Compare resharding with a raw read.", TransferSettings, "bench.transfer:measure_transfers"
    ),
    "perplexity": _benchmark(
        "Compare quantised weights and KV dtypes with bfloat16.",
        PerplexitySettings,
        "bench.perplexity:measure_perplexity",
    ),
    "speculation": _benchmark(
        "Compare the proposers with none.",
        SpeculationSettings,
        "bench.speculation:compare_proposers",
    ),
    "faults": _benchmark(
        "Time the pause that each fault causes.", FaultsSettings, "bench.faults:measure_pauses"
    ),
    "fairness": _benchmark(
        "Time a short request's wait behind large ones, and what it costs them.",
        FairnessSettings,
        "bench.fairness:measure_waits",
    ),
    "tenants": _benchmark(
        "Time a light tenant's first tokens beside a flood.",
        TenantsSettings,
        "bench.tenants:measure_isolation",
    ),
    "disk": _benchmark(
        "Time a prompt from the disk cache, and what writing costs.",
        DiskSettings,
        "bench.disk:measure_disk",
    ),
    "roles": _benchmark(
        "Compare switching roles with fixed splits.", RolesSettings, "bench.roles:compare_splits"
    ),
    "upkeep": _benchmark(
        "Measure what its workers cost a router.", UpkeepSettings, "bench.upkeep:measure_upkeep"
    ),
    "routing": _benchmark(
        "Compare the routing policies on a trace.",
        RoutingSettings,
        "bench.routing:compare_policies",
    ),
    "streams": _benchmark(
        "Measure the router's cost for each token.", StreamsSettings, "bench.streams:measure_router"
    ),
    "decisions": _benchmark(
        "Time the router's choice in a large fleet.",
        DecisionsSettings,
        "bench.routing_decisions:measure_decisions",
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, conflict_handler="resolve", **options)
        self.schema: type[Settings] | None = None  # if it parses one command
        self._words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if self.schema is None:
            return super().parse_known_args(args, namespace)
        if self.schema is vllm_flags.VllmServeSettings:
            self._words = args = vllm_flags.in_our_spelling(self, args)
            vllm_flags.add_key_flags(self, args)
        parsed, unknown = super().parse_known_args(args, namespace)
        if flag_and_advice := vllm_flags.explain_unknown(unknown, self.schema.model_fields):
            self.exit(2, f"error: `{self.prog}` has no {flag_and_advice}.\n")
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return parsed, []

    def error(self, message: str) -> NoReturn:
        message = without_values(message, [*sys.argv[1:], *self._words])
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="splitserve", description="An LLM server that splits prefill and decode.")
    parser.add_argument("--version", action="version", version=version("splitserve"))
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_commands(subcommands, COMMANDS)
    _define(subcommands.add_parser("rank", description=_RANK.help), _RANK)  # not in the help
    bench = subcommands.add_parser("bench", help="Measure speed and accuracy.")
    _add_commands(bench.add_subparsers(required=True, metavar="BENCHMARK"), BENCHMARKS)
    return parser


def _add_commands(subcommands: Any, table: dict[str, Command]) -> None:
    for name, command in table.items():
        parser = subcommands.add_parser(
            name,
            help=command.help,
            description=command.help,
            epilog="Each flag can also be set as SPLITSERVE_<FLAG>, such as SPLITSERVE_HOST.",
        )
        _define(parser, command)


def _define(parser: _Parser, command: Command) -> None:
    parser.schema = command.schema
    add_flags(parser, command.schema)
    if command.schema is vllm_flags.VllmServeSettings:
        vllm_flags.add_vllm_flags(parser)
    parser.set_defaults(command=command)


def main() -> NoReturn:
    lifeline.watch()
    raise_open_file_limit()
    args = build_parser().parse_args()
    redact = partial(without_secrets, arguments=sys.argv[1:], environ=os.environ)
    try:
        args.command.run(read_settings(args.command.schema, args, os.environ))
        status = 0
    except (FatalError, RequestError) as error:
        lifeline.report_error(" ".join(redact(str(error)).split()))
        status = 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as in `splitserve chat | head`
        os._exit(128 + signal.SIGPIPE)
    except Exception:
        logger.error("Exiting after an unexpected error\n%s", redact(traceback.format_exc()))
        status = 1
    sys.stdout.flush()
    # A normal exit would wait for threads, and one may be in a long load or a hung step.
    os._exit(status)
