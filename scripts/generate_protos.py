"""Regenerates protos/v1 from the .proto files. With --check, fails if it is stale instead."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent.parent / "protos"
GENERATED = PROTOS / "v1"
STUB_PLUGINS = ["mypy", "mypy_grpc"]


def generate() -> dict[str, str]:
    plugins = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}"]
        command += [f"--plugin={plugins}/protoc-gen-{name}" for name in STUB_PLUGINS]
        command += [f"--{name}_out={out}" for name in ("python", "grpc_python")]
        command += [f"--{name}_out=quiet:{out}" for name in STUB_PLUGINS]
        command += sorted(map(str, PROTOS.glob("splitserve/v1/*.proto")))
        subprocess.run(command, check=True)
        return {path.name: relocate(path.read_text()) for path in Path(out).rglob("*_pb2*")}


def relocate(code: str) -> str:
    """protoc assumes that the Python package is named as the proto package is."""
    return re.sub(r"splitserve\.v1( import|\.[a-z]+_pb2)", r"splitserve.protos.v1\1", code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    fresh = generate()
    present = {path.name: path.read_text() for path in GENERATED.glob("*_pb2*")}
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"stale: {', '.join(stale)}. Run `uv run scripts/generate_protos.py`.")
    for name in stale:
        if name in fresh:
            (GENERATED / name).write_text(fresh[name])
        else:
            (GENERATED / name).unlink()


if __name__ == "__main__":
    main()
