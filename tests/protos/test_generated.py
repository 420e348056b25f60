import subprocess
import sys

from tests.support.programs import REPOSITORY, require_program


def test_the_generated_code_is_fresh():
    script = REPOSITORY / "scripts/generate_protos.py"
    result = subprocess.run([sys.executable, script, "--check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_protos_pass_buf_lint():
    command = [require_program("buf"), "lint", REPOSITORY / "protos"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
