"""Starts captures of a replica's steps, each in a folder of its own."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from splitserve.common.engine.loop import EngineLoop
from splitserve.common.runner.phases import ProfileCapture


@dataclass(slots=True)
class Profiler:
    _loop: EngineLoop
    _worker_id: str
    _root: Path | None
    _steps: int
    number: int = 0  # of the latest capture

    def start(self, steps: int = 0, number: int = 0) -> Path:
        """Raises `OSError` if it could not write there. No caller can choose the folder."""
        self.number = number or self.number + 1
        root = self._root or Path(tempfile.gettempdir())
        folder = root.absolute() / f"{self._worker_id}-{self.number}"
        folder.mkdir(parents=True, exist_ok=True)
        self._loop.capture = ProfileCapture(folder, steps or self._steps)
        return folder
