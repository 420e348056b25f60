"""`splitserve up`."""

import json
import shlex
import signal
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from splitserve.common.base.addresses import Endpoints, join_address, split_address
from splitserve.common.base.errors import StartupError
from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.config.settings import variable_name
from splitserve.common.rpc.tls import certified_hosts
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import Stack, running_stack
from splitserve.supervisor.tokens import make_token, saved_for


async def up(settings: StackSettings) -> None:
    if token := make_token(settings):
        settings = settings.model_copy(update={"service_token": token})
    async with running_stack(settings) as stack:
        with (
            saved_for(stack.worker_addresses, token) if token else nullcontext(),
            # The router finishes its streams first, which leaves the workers nothing to hand over.
            draining_on_sigterm(partial(stack.router.send_signal, signal.SIGTERM)),
        ):
            print(_ready_message(stack, settings), flush=True)
            how = await stack.router.exited()
        if stack.router.process.returncode:
            raise StartupError(f"{how}, so the stack has stopped.")


def _ready_message(stack: Stack, settings: StackSettings) -> str:
    # Two prompts, so that the second call is not answered from the cache and shows a handoff too.
    http_body: dict[str, object] = {"prompt": "Three planets are"}
    route, grpc_body = "completions", {"prompt": "Once upon a time"}
    if stack.can_chat:
        http_body = {"messages": [{"role": "user", "content": "Name three planets."}]}
        route = "chat/completions"
    limit = {"max_tokens": 32}
    endpoints = stack.endpoints
    chat, curl, grpcurl, hint = "splitserve chat", "curl", "grpcurl -plaintext", ""
    if settings.tls_cert and settings.tls_key:
        endpoints = _as_certified(endpoints, certified_hosts(settings.tls_cert, settings.tls_key))
        cert = shlex.quote(str(settings.tls_cert))
        chat, curl = f"{chat} --tls-ca {cert}", f"curl --cacert {cert}"
        grpcurl = f"grpcurl -cacert {cert}"
    if settings.api_key or settings.tenants:
        header = f' -H "Authorization: Bearer ${variable_name("api_key")}"'
        curl, grpcurl = curl + header, grpcurl + header
        hint = f"With the API key exported as {variable_name('api_key')}:\n\n"
    http, grpc = endpoints.http, endpoints.grpc
    posted = [f"{http}/v1/{route}", "-H", "Content-Type: application/json"]
    posted += ["-d", json.dumps({**http_body, **limit})]
    called = ["-d", json.dumps({**grpc_body, "sampling": limit})]
    called += [grpc, "splitserve.v1.Inference/Generate"]
    chat = f"  {chat} --url {http}\n\n" if stack.can_chat else ""
    return (
        f"\nsplitserve is ready: {settings.name} on {http} and gRPC {grpc}\n"
        f"Its status page is at {http}/\n\n{hint}"
        f"{chat}  {curl} {shlex.join(posted)}\n\n  {grpcurl} {shlex.join(called)}\n"
    )


def _as_certified(endpoints: Endpoints, certified: list[str]) -> Endpoints:
    """Clients refuse a host that the certificate does not name."""
    host, grpc_port = split_address(endpoints.grpc)
    names = [name for name in certified if "*" not in name]
    if host in names or not names or endpoints.http is None:
        return endpoints
    name = "localhost" if "localhost" in names else names[0]
    http = f"https://{join_address(name, split_address(endpoints.http)[1])}"
    return replace(endpoints, grpc=join_address(name, grpc_port), http=http)
