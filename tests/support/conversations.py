"""Random conversations in OpenAI's shape, in which each piece of text is unique."""

import json
from dataclasses import dataclass, field
from random import Random


@dataclass
class Sample:
    random: Random
    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    in_order: list = field(default_factory=list)  # what the user and the assistant say
    thoughts: list = field(default_factory=list)
    kinds: set = field(default_factory=set)

    def text(self, *also_in):
        piece = f"word{len(self.pieces)}é"
        for pieces in (self.pieces, *also_in):
            pieces.append(piece)
        return piece

    def has(self, kind, chance=0.25):
        if drawn := self.random.random() < chance:
            self.kinds.add(kind)
        return drawn

    def say(self, role, **fields):
        self.messages.append({"role": role, **fields})

    def add_tools(self):
        for name in ("look", "jump"):
            properties = {self.text(): {"type": "string", "description": self.text()}}
            parameters = {"type": "object", "properties": properties}
            function = {"name": name, "description": self.text(), "parameters": parameters}
            self.tools.append({"type": "function", "function": function})

    def call(self, id_, arguments):
        function = {"name": self.random.choice(["look", "jump"]), "arguments": arguments}
        return {"id": id_, "type": "function", "function": function}


def ordinary_conversation(seed):
    """Turns that alternate, and one call at a time, with its arguments as an object."""
    sample = Sample(Random(seed))
    if sample.has("system", 0.5):
        sample.say("system", content=sample.text())
    if sample.has("tools", 0.5):
        sample.add_tools()
    for turn in range(sample.random.randint(1, 3)):
        if turn:
            sample.say("assistant", content=f"{sample.text()}\n")
        sample.say("user", content=f' {sample.text()} <"&> ')
        if sample.tools and sample.has("calls", 0.5):
            call = sample.call(f"abcdefgh{turn}", {sample.text(): sample.text()})
            sample.say("assistant", content="", tool_calls=[call])
            sample.say("tool", content=sample.text(), tool_call_id=call["id"])
    return sample


def any_conversation(seed):
    sample = Sample(Random(seed))
    if sample.has("tools", 0.5):
        sample.add_tools()
    for role in ("system", "developer"):
        if sample.has(role, 0.4):
            sample.say(role, content=sample.text())
    for _ in range(sample.random.randint(1, 4)):
        if not sample.has("no user turn", 0.1):
            _add_user(sample)
        if sample.has("late system", 0.1):
            sample.say(sample.random.choice(["system", "developer"]), content=sample.text())
        if sample.has("stray result", 0.05):
            sample.say("tool", content=sample.text(), tool_call_id="lost")
        while sample.has("calls", 0.4):
            _add_calls(sample)
        if not sample.has("no answer", 0.3):
            _add_reply(sample, None if sample.has("empty reply") else sample.text(sample.in_order))
    if not sample.messages or sample.has("user last", 0.5):
        _add_user(sample)
    return sample


def _add_user(sample):
    content = sample.text(sample.in_order)
    if sample.has("parts"):
        content = [{"type": "text", "text": t} for t in (content, sample.text(sample.in_order))]
    sample.say("user", content=content, name=sample.text() if sample.has("names", 0.1) else None)


def _add_reply(sample, content, **fields):
    # The null fields are those that the openai package dumps.
    nulls = dict.fromkeys(["refusal", "annotations", "audio", "function_call", "tool_calls"])
    if sample.has("thinking"):
        thought = f"thought{len(sample.thoughts)}é"
        sample.thoughts.append(thought)
        fields[sample.random.choice(["reasoning", "reasoning_content"])] = thought
    if sample.has("refusal", 0.05):
        fields["refusal"] = sample.text()
    if sample.has("names", 0.05):
        fields["name"] = sample.text()
    sample.say("assistant", content=content, **nulls | fields)


def _add_calls(sample):
    content = sample.text() if sample.has("text beside calls") else sample.random.choice([None, ""])
    if sample.has("function_call", 0.1):
        function = sample.call(None, _arguments(sample))["function"]
        _add_reply(sample, content, function_call=function)
        sample.say("function", name=function["name"], content=sample.text())
        return
    prefix = "call_0123456789ab" if sample.has("foreign ids", 0.5) else "abcde"
    calls = [
        sample.call(f"{prefix}{len(sample.messages):03}{index}", _arguments(sample))
        for index in range(3 if sample.has("parallel calls", 0.4) else 1)
    ]
    _add_reply(sample, content, tool_calls=calls)
    for call in sample.random.sample(calls, len(calls)):
        if not sample.has("unanswered call", 0.1):
            sample.say("tool", content=sample.text(), tool_call_id=call["id"])


def _arguments(sample):
    if sample.has("blank arguments", 0.1):
        return sample.random.choice(["", " ", None])
    whole = json.dumps({sample.text(): sample.text()}, ensure_ascii=False)
    return whole[:-2] if sample.has("cut arguments", 0.15) else whole
