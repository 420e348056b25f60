"""What `helm test` runs: waits for the router, and has it generate some text."""

import json
import os
import sys
import time
import urllib.error
import urllib.request

url, deadline = sys.argv[1], time.monotonic() + int(sys.argv[2])
body = {"prompt": "Three planets are", "max_tokens": 16, "temperature": 0, "ignore_eos": True}
headers = {"Content-Type": "application/json"}
if key := os.environ.get("API_KEY", "").strip():  # a Secret made from a file ends in a newline
    headers["Authorization"] = f"Bearer {key}"
request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)

while True:
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            reply = json.load(response)
        break
    except urllib.error.HTTPError as error:
        problem = f"{error.code} {error.read().decode()}"
        if error.code != 503:
            sys.exit(f"error: {url} answered {problem}")
    except OSError as error:  # a Service refuses connections while it has no ready pod
        problem = str(error)
    if time.monotonic() > deadline:
        sys.exit(f"error: {url} never became ready: {problem}")
    time.sleep(2)

text = reply["choices"][0]["text"]
print(body["prompt"] + text)
print(json.dumps(reply["splitserve"]))
if not text:
    sys.exit("error: the model generated no text")
