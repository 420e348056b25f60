"""`splitserve bench kernels`, with each row of its tables as a figure."""

import subprocess
import sys

from kit.results import report
from tests.support.processes import COMMAND


def main(device: str) -> int:
    command = [*COMMAND, "bench", "kernels", f"--device={device}", *["--quick"] * (device == "cpu")]
    header: list[str] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bench:
        for line in bench.stdout or ():
            print(line, end="")
            cells = [cell.strip() for cell in line.split("|")[1:-1]]
            if not (header and cells):
                header = cells
            elif cells[0].strip("-:"):
                report(cells[0], {k: v for k, v in zip(header[1:], cells[1:], strict=True) if v})
    return bench.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
