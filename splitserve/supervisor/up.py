"""`splitserve up`."""

import json
import shlex

from splitserve.common.errors import StartupError
from splitserve.common.settings import StackSettings
from splitserve.supervisor.stack import Stack, running_stack


async def up(settings: StackSettings) -> None:
    async with running_stack(settings) as stack:
        print(_ready_message(stack), flush=True)
        raise StartupError(f"{await stack.failure()}, so the stack has stopped.")


def _ready_message(stack: Stack) -> str:
    http_body: dict[str, object] = {"prompt": "Three planets are"}
    route, grpc_body = "completions", http_body
    if stack.can_chat:
        http_body = {"messages": [{"role": "user", "content": "Name three planets."}]}
        route, grpc_body = "chat/completions", {"chat": http_body}
    limit = {"max_tokens": 32}
    http, grpc = stack.endpoints.http, stack.endpoints.grpc
    curl = ["curl", f"{http}/v1/{route}", "-H", "Content-Type: application/json"]
    curl += ["-d", json.dumps({**http_body, **limit})]
    grpcurl = ["grpcurl", "-plaintext", "-d", json.dumps({**grpc_body, "sampling": limit})]
    grpcurl += [grpc, "splitserve.v1.Inference/Generate"]
    return (
        f"\nsplitserve is ready: {stack.model_name} on {http} and gRPC {grpc}\n\n"
        f"  {shlex.join(curl)}\n\n  {shlex.join(grpcurl)}\n"
    )
