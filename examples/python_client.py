"""Streams a reply from a running server, and then asks for one in a fixed form.

python examples/python_client.py 127.0.0.1:50051
"""

import sys

import splitserve

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"

with splitserve.Client(address, timeout=120) as client:
    messages = [{"role": "user", "content": "Name three planets."}]
    with client.stream_chat(messages, max_tokens=32, temperature=0) as stream:
        for delta in stream:
            print(delta.text, end="", flush=True)
        messages.append(stream.result().choices[0].message)

    messages.append({"role": "user", "content": "Which planet is the largest?"})
    answer = client.chat(messages, choice=["Mars", "Jupiter", "Venus"], temperature=0)
    print(f"\nThe largest: {answer.text}")
