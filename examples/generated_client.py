"""Calls a running server with nothing but `inference.proto`, as any language can.

pip install grpcio-tools
python -m grpc_tools.protoc -I protos/splitserve/v1 --python_out=examples \
    --grpc_python_out=examples inference.proto
python examples/generated_client.py 127.0.0.1:50051
"""

import os
import sys

import grpc
from inference_pb2 import Chat, ChatMessage, GenerateRequest, SamplingParams
from inference_pb2_grpc import InferenceStub

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
key = os.environ.get("SPLITSERVE_API_KEY") or "unused"

request = GenerateRequest(
    chat=Chat(messages=[ChatMessage(role="user", content="Name three planets.")]),
    sampling=SamplingParams(max_tokens=32, temperature=0),
)
with grpc.insecure_channel(address) as channel:
    metadata = [("authorization", f"Bearer {key}")]
    for response in InferenceStub(channel).Generate(request, timeout=120, metadata=metadata):
        print(response.text, end="", flush=True)
print()
