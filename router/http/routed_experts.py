"""The experts that a choice's tokens were routed to, as vLLM encodes them."""

import base64
import io
from collections import defaultdict

import numpy as np

from splitserve.router.core.events import PromptTokens, ReplyUpdate


class RoutedExperts:
    """A position's experts come with the score of the token that it predicts."""

    def __init__(self) -> None:
        self._rows: dict[int, list[bytes]] = defaultdict(list)
        self._per_layer = 1

    def collect(self, update: ReplyUpdate) -> None:
        prompt = [
            e for event in update.events if isinstance(event, PromptTokens) for e in event.logprobs
        ]
        for entry in filter(lambda entry: entry.routed_experts, [*prompt, *update.logprobs]):
            self._rows[update.choice].append(entry.routed_experts)
            self._per_layer = entry.experts_per_layer

    def encoded(self, choice: int) -> str | None:
        """An array of [positions, layers, experts in each], as a .npy file in base64."""
        if not (rows := self._rows[choice]):
            return None
        ids = np.frombuffer(b"".join(rows), "<u2").reshape(len(rows), -1, self._per_layer)
        np.save(file := io.BytesIO(), ids)
        return base64.b64encode(file.getvalue()).decode()
