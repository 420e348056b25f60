"""The one path that every request takes, whichever API it came by.

It is checked and tokenised, given a decode worker and perhaps a prefill worker, and sent to the
decode worker alone. The tokens that come back are turned into text.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass

from splitserve.common.errors import UnavailableError, UnknownModelError
from splitserve.common.rpc.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.router.fleet import Fleet
from splitserve.router.request import Request, prepare
from splitserve.router.served_model import ServedModel
from splitserve.router.transcript import Transcript


@dataclass(frozen=True, slots=True)
class Router:
    model: ServedModel
    fleet: Fleet
    disagg: str

    def check_model(self, name: str | None) -> None:
        if name and name != self.model.name:
            raise UnknownModelError(
                f"model: {name!r:.200} is not served here. Use {self.model.name!r}."
            )

    async def generate(self, request: Request) -> AsyncGenerator[GenerateResponse, None]:
        """Ends with a finish reason or raises. Closing the generator cancels the work."""
        received_at, request_id = time.perf_counter(), secrets.token_hex(12)
        self.check_model(request.model)
        with ExitStack() as decoding, ExitStack() as prefilling:
            decode = self.fleet.choose_decode()
            decoding.enter_context(decode.loaded())
            prompt, params = await asyncio.to_thread(prepare, request, self.model, decode.limits)
            call = DecodeRequest(
                request_id=request_id, prompt_token_ids=prompt, sampling=sampling_to_proto(params)
            )
            if self.disagg != "never" and (prefill := self.fleet.choose_prefill(decode)):
                prefilling.enter_context(prefill.loaded())
                call.prefill.address = prefill.address
                call.prefill.always = self.disagg == "always"

            transcript = Transcript(
                request_id, self.model.tokenizer, len(prompt), params, request.stop, received_at
            )
            async with aclosing(decode.decode(call)) as stream:
                async for decoded in stream:
                    prefilling.close()
                    yield (response := transcript.extend(decoded))
                    if response.finish_reason:
                        return
            raise UnavailableError(f"lost {decode.info.id}: its stream ended early")
