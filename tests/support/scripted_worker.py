"""A slow worker whose model, in $SCRIPTED, is made to write the replies in $REPLIES.

A prompt with N turns of the assistant gets the Nth. Only the draw is steered, and it obeys any
grammar. It takes the shortest tokens, so the reply's text would be tokenised differently.
Each prompt is also written beside that file.
"""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.sampling.state import Draw, SamplingState
from splitserve.router.text.tokenizer import Tokenizer

REPLIES = Path(os.environ["REPLIES"])
tokenizer = Tokenizer.load(Checkpoint.locate(os.environ["SCRIPTED"]))
spell = cache(tokenizer.token_bytes)
markers_first = sorted(
    range(tokenizer.size), key=lambda token: (not tokenizer.is_added(token), len(spell(token)))
)
begin = SamplingState.__init__


def begin_with_script(self, params, tokens, prompt_length, *arguments, **options):
    begin(self, params, tokens, prompt_length, *arguments, **options)
    self.reads_last_token, self.ignores_history = True, False


def draw_from_script(self, known, pending=(), mask=None):
    if not hasattr(self, "script"):
        prompt = b"".join(map(spell, self._tokens[: self._prompt_length]))
        self.script = b""
        if prompt.endswith(b"assistant:"):  # unlike one that is computed ahead of its turn
            REPLIES.with_name("prompt").write_bytes(prompt)
            self.script = json.loads(REPLIES.read_text())[prompt.count(b"assistant:") - 1].encode()
    written = [*self._tokens[self._prompt_length : known], *pending]
    rest = (self.script + b"</s>")[sum(len(spell(token)) for token in written) :] or b"</s>"
    fitting = (t for t in markers_first if rest.startswith(spell(t)) and (mask is None or mask[t]))
    if (token := next(fitting, None)) is None:
        raise InvalidRequestError(None, f"the grammar rules out the script's {rest!r}")
    only = np.array([token], np.int64)
    return Draw(self.params, known + len(pending), self._choice, allowed=only)


SamplingState.__init__, SamplingState.draw = begin_with_script, draw_from_script

import tests.support.slow_worker  # noqa: E402, F401
