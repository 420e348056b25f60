"""Reads the streams of the Responses API and of Anthropic's."""

import json


def events_of(lines):
    """Each event's name must be its type."""
    name = None
    for line in lines:
        key, _, value = line.partition(": ")
        if key == "event":
            name = value
        elif key == "data" and value != "[DONE]":
            event = json.loads(value)
            assert event["type"] == name
            yield event


def streamed(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return list(events_of(response.text.splitlines()))
