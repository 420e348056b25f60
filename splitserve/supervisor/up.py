"""`splitserve up`."""

import json
import shlex

from splitserve.common.errors import StartupError
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import Stack, running_stack


async def up(settings: StackSettings) -> None:
    async with running_stack(settings) as stack:
        print(_ready_message(stack), flush=True)
        raise StartupError(f"{await stack.failure()}, so the stack has stopped.")


def _ready_message(stack: Stack) -> str:
    # Two prompts, so that the second call is not answered from the cache and shows a handoff too.
    http_body: dict[str, object] = {"prompt": "Three planets are"}
    route, grpc_body = "completions", {"prompt": "Once upon a time"}
    if stack.can_chat:
        http_body = {"messages": [{"role": "user", "content": "Name three planets."}]}
        route = "chat/completions"
    limit = {"max_tokens": 32}
    http, grpc = stack.endpoints.http, stack.endpoints.grpc
    curl = ["curl", f"{http}/v1/{route}", "-H", "Content-Type: application/json"]
    curl += ["-d", json.dumps({**http_body, **limit})]
    grpcurl = ["grpcurl", "-plaintext", "-d", json.dumps({**grpc_body, "sampling": limit})]
    grpcurl += [grpc, "splitserve.v1.Inference/Generate"]
    chat = f"  splitserve chat --url {http}\n\n" if stack.can_chat else ""
    return (
        f"\nsplitserve is ready: {stack.model_name} on {http} and gRPC {grpc}\n\n"
        f"{chat}  {shlex.join(curl)}\n\n  {shlex.join(grpcurl)}\n"
    )
