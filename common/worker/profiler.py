"""Starts captures of a replica's steps, each in a folder of its own."""

import tempfile
from pathlib import Path

from splitserve.common.engine.loop import EngineLoop
from splitserve.common.runner.phases import ProfileCapture


class Profiler:
    def __init__(self, loop: EngineLoop, worker_id: str, root: Path | None, steps: int) -> None:
        self.number = 0  # of the latest capture
        self._loop = loop
        self._worker_id = worker_id
        self._root = root
        self._steps = steps

    def start(self, steps: int = 0, number: int = 0) -> Path:
        """Raises `OSError` if it could not write there. No caller can choose the folder."""
        self.number = number or self.number + 1
        root = self._root or Path(tempfile.gettempdir())
        folder = root.absolute() / f"{self._worker_id}-{self.number}"
        folder.mkdir(parents=True, exist_ok=True)
        self._loop.capture = ProfileCapture(folder, steps or self._steps)
        return folder
