"""A worker or a client of an earlier release must still understand every message."""

import importlib
from pathlib import Path

from tests.support.programs import REPOSITORY

RECORD = Path(__file__).with_name("wire.txt")


def wire_contract():
    for source in sorted((REPOSITORY / "protos/splitserve/v1").glob("*.proto")):
        file = importlib.import_module(f"splitserve.protos.v1.{source.stem}_pb2").DESCRIPTOR
        for message in file.message_types_by_name.values():
            for field in message.fields:
                kind = field.message_type or field.enum_type
                shape = f"{'repeated ' * field.is_repeated}{kind.name if kind else field.type}"
                yield f"{message.name}.{field.name} = {field.number}: {shape}"
        for enum in file.enum_types_by_name.values():
            yield from (f"{enum.name}.{value.name} = {value.number}" for value in enum.values)
        for service in file.services_by_name.values():
            for call in service.methods:
                ends = (
                    (call.input_type, call.client_streaming),
                    (call.output_type, call.server_streaming),
                )
                shape = " -> ".join("stream " * streams + kind.name for kind, streams in ends)
                yield f"{service.name}/{call.name}: {shape}"


def test_the_wire_contract_only_grows():
    recorded, current = set(RECORD.read_text().splitlines()), set(wire_contract())
    assert not recorded - current, "these were changed or removed"
    assert not current - recorded, f"add these to {RECORD.name}"
