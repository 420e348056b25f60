"""Packs a folder that checks and measures splitserve on a GPU host with no network.

Run it on x86-64 Linux, with `uv` on the path. docs/gpu.md describes the kit.
"""

import argparse
import sys
from pathlib import Path

from kit.packing import MIB, PackingError, pack

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    command = parser.add_subparsers(dest="command", required=True).add_parser("pack")
    command.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    out = parser.parse_args().out
    try:
        size = pack(out.resolve())
    except PackingError as error:
        sys.exit(f"error: {error}")
    print(f"Packed {size / MIB:.1f} MiB. On the host: python {out}/run.py correctness --out OUT")
