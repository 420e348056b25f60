"""A reply's text through the parser, with a check that its events come in a valid order."""

import itertools
import json
from typing import NamedTuple

from splitserve.router.core.events import CallArguments, CallEnd, CallStart, Text, Thinking
from splitserve.router.text.reply_parser import ReplyParser


class Reply(NamedTuple):
    thinking: str
    text: str
    calls: list  # each one's name and arguments
    has_called: bool


def parse(markup, text, cuts=(), is_whole=True):
    parser, thinking, content, calls, ends = ReplyParser(markup), "", "", [], []
    for start, stop in itertools.pairwise([0, *sorted(cuts), None]):
        parser.push(text[start:stop], final=is_whole and stop is None)
        for event in parser.take():
            assert (len(calls) > len(ends)) == isinstance(event, CallArguments | CallEnd)
            match event:
                case Thinking(new):
                    thinking += new
                case Text(new):
                    assert new
                    content += new
                case CallStart(index, _, name):
                    assert index == len(calls)
                    calls.append((name, ""))
                case CallArguments(index, new):
                    assert index == len(calls) - 1
                    calls[-1] = (calls[-1][0], calls[-1][1] + new)
                case CallEnd(index, is_complete):
                    assert index == len(ends)
                    assert is_complete == is_json(calls[-1][1])
                    ends.append(is_complete)
    assert len(calls) == len(ends) or not is_whole
    return Reply(thinking, content, calls, parser.has_called)


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
