"""The checks of each stage, most valuable first.

Triton compiles on one core, for seconds a kernel, into a cache on disk that all processes share.
So what needs no timing runs side by side, and what is timed has been compiled beforehand.
"""

from collections.abc import Callable

from kit.runner import Check

STAGE_SECONDS = 450  # with unpacking and the last check's end, under 8 minutes

_TESTS_SECONDS = 420
_KERNEL_TESTS = "--confcutdir=tests/kernels", "tests/kernels/triton_ops", "-k"


def _program(name: str, *arguments: str) -> tuple[str, ...]:
    return "-m", f"kit.checks.{name}", *arguments


def _tests(
    name: str, device: str, *selection: str, shards: int = 1, seconds: int = _TESTS_SECONDS
) -> list[Check]:
    shards = shards if device == "cuda" else 1
    return [
        Check(
            f"{name}/{shard + 1}" if shards > 1 else name,
            _program("tests", device, str(shard), str(shards), *selection),
            seconds,
        )
        for shard in range(shards)
    ]


def _environment(device: str) -> Check:
    return Check("environment", _program("environment", device), 90, required=True)


def correctness(device: str) -> list[Check]:
    engine, stack = "tests/gpu/test_engine.py", "tests/gpu/test_stack.py"
    others = "not (benchmark or libraries or test_quantised)"
    return [
        _environment(device),
        *_tests("kernels", device, *_KERNEL_TESTS, others, shards=6),
        *_tests("families", device, engine, "-k", "each_family", shards=2),
        *_tests("graphs", device, engine, "-k", "graphs_give"),
        *_tests("stack", device, stack, "-k", "whole_stack"),
        *_tests("deterministic", device, engine, "-k", "deterministic_output"),
        *_tests("suspend", device, stack, "-k", "suspended_worker"),
        *_tests("killed-worker", device, stack, "-k", "killed_worker"),
        *_tests("attention-libraries", device, *_KERNEL_TESTS, "libraries"),
        *_tests("bfloat16", device, engine, "-k", "bfloat16_is"),
        *_tests("layouts", device, stack, "-k", "between_devices"),
        *_tests("speculation", device, engine, "-k", "speculation"),
    ]


def speed(device: str) -> list[Check]:
    compiled = "ops", "8b", "30b-a3b"
    return [
        _environment(device),
        *(Check(f"compile/{name}", _program("compile", device, name), 130) for name in compiled),
        Check("bench-kernels", _program("ops", device), 120, alone=True),
        Check("8b", _program("serving", device, "8b"), 200, alone=True),
        Check("30b-a3b", _program("serving", device, "30b-a3b"), 240, alone=True),
    ]


def quantised(device: str) -> list[Check]:
    formats, engine = ("fp8", "int4"), "tests/gpu/test_engine.py"
    return [
        _environment(device),
        *_tests("kernels", device, *_KERNEL_TESTS, "test_quantised", shards=8, seconds=180),
        *_tests("models", device, engine, "-k", "quantised_model", shards=4, seconds=180),
        *(Check(f"compile/8b-{f}", _program("compile", device, "8b", f), 150) for f in formats),
        *(Check(f"8b-{f}", _program("serving", device, "8b", f), 200, alone=True) for f in formats),
    ]


def handoff(device: str) -> list[Check]:
    def read(name: str, transport: str, *decode_flags: str, **variables: str) -> Check:
        program = _program("handoff", device, transport, *decode_flags)
        return Check(name, program, 180, alone=True, variables=variables)

    memory = _program("tests", device, "0", "1", "tests/gpu/test_stack.py", "-k", "is_freed")
    return [
        _environment(device),
        read("nixl", "nixl"),
        read("grpc", "grpc"),
        read("ucx", "ucx"),
        Check("freed-memory", memory, 180, alone=True),
        read("nixl-ipc-cache", "nixl", UCX_CUDA_IPC_CACHE="y"),
        read("converted/blocks", "nixl", "--block-size=64"),
        read("converted/fp8", "nixl", "--kv-dtype=fp8"),
    ]


STAGES: dict[str, Callable[[str], list[Check]]] = {
    stage.__name__: stage for stage in (correctness, speed, quantised, handoff)
}
