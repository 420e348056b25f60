"""Each example asks the same question, and must print the same answer."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.processes import eventually, up
from tests.support.programs import REPOSITORY, require_program

EXAMPLES = REPOSITORY / "examples"


def output_of(*command, **options):
    environment = os.environ | {"PYTHONUTF8": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(command, env=environment, timeout=180, **options).decode()


@pytest.fixture(scope="module")
def answer(stack):
    question = [{"role": "user", "content": "Name three planets."}]
    body = {"messages": question, "max_tokens": 32, "temperature": 0}
    [choice] = stack.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert len(choice["message"]["content"]) > 10
    return choice["message"]["content"]


def test_openai_client(stack, answer):
    assert output_of(sys.executable, EXAMPLES / "openai_client.py", stack.url) == f"{answer}\n"


def test_grpcurl(stack, answer):
    require_program("grpcurl")
    output = output_of(EXAMPLES / "grpcurl.sh", stack.grpc)
    messages = json.loads("[" + output.replace("\n}\n{", "},{") + "]")
    assert "".join(message.get("text", "") for message in messages) == answer


def test_generated_client(stack, answer, tmp_path):
    shutil.copy(REPOSITORY / "protos/splitserve/v1/inference.proto", tmp_path)
    script = shutil.copy(EXAMPLES / "generated_client.py", tmp_path)
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "inference.proto"]
    output_of(*protoc, "--python_out=.", "--grpc_python_out=.", cwd=tmp_path)
    assert output_of(sys.executable, script, stack.grpc) == f"{answer}\n"


def test_python_client(stack, answer):
    output = output_of(sys.executable, EXAMPLES / "python_client.py", stack.grpc)
    assert re.fullmatch(re.escape(answer) + "\nThe largest: (Mars|Jupiter|Venus)\n", output)


def test_offline_batch(tiny, answer):
    output = output_of(sys.executable, EXAMPLES / "offline_batch.py", tiny)
    first, too_long, last = map(json.loads, output.splitlines())
    assert first["answer"] == answer
    assert "context length is 512 tokens" in too_long["error"]
    assert last["answer"] != answer


def test_every_example_has_a_test():
    examples = [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.sh")]
    assert not [path.name for path in examples if f"test_{path.stem}" not in globals()]


@pytest.mark.slow
def test_grpo(smollm):
    """Its reward rises, and a second run repeats the first although a worker dies."""
    runs = []
    with up(smollm, "--disagg=always", "--kv-cache-gb=0.1") as server:
        for loses_a_worker in False, True:
            command = [sys.executable, EXAMPLES / "grpo.py", server.url, smollm, "--steps=6"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
                lines = [trainer.stdout.readline() for _ in range(2)]
                if loses_a_worker:
                    eventually(lambda: server.workers("decode")[0]["running"])
                    os.kill(server.workers("decode")[0]["pids"][0], signal.SIGKILL)
                runs.append(lines + trainer.stdout.readlines())
            assert trainer.returncode == 0
        assert "Starting another" in server.process.output
    print(*runs[0], sep="")
    rewards = [float(re.search(r"reward ([\d.]+)", line)[1]) for line in runs[0]]
    assert runs[0] == runs[1]
    assert rewards[-1] > rewards[0] + 0.2
