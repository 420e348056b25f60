import json
import re

import pytest
import transformers
from openai.types.chat import ChatCompletionMessage

from splitserve.client.requests import chat_call
from splitserve.common.base.errors import InvalidRequestError, RequestError, StartupError
from splitserve.router.api.grpc import read_request
from splitserve.router.api.openai.bodies import ChatBody
from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.text import template_sandbox
from splitserve.router.text.chat_template import ChatTemplate
from splitserve.router.text.prompts import tokenize
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.tool_formats import TOOL_FORMATS
from tests.support.chat_templates import SPECIAL_TOKENS, TEMPLATES, template
from tests.support.checkpoints import copy_with
from tests.support.conversations import any_conversation
from tests.support.scripted import FAMILIES


def said(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, content=None, **fields):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "f", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    return said("assistant", content, tool_calls=calls, **fields)


def result(index):
    return said("tool", f"R{index}", tool_call_id=f"call_{index}")


SYSTEM, USER = said("system", "Be brief."), said("user", "Where?")
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def load(folder, **settings):
    return ServedModel.load(FrontendSettings(model=str(folder), **settings))


def over_http(messages, **fields):
    return ChatBody.parse(json.dumps({"messages": messages, **fields}).encode()).request().input


def over_grpc(messages, **fields):
    return read_request(chat_call(messages, fields).request).input


def render(source, messages, **fields):
    return ChatTemplate(source, SPECIAL_TOKENS).render(over_http(messages, **fields))


@pytest.mark.parametrize(
    ("trait", "messages", "expected"),
    [
        ("ordinary", [calling(" ")], "[assistant]<call>f {}</call>"),
        (
            "ordinary",
            [calling('{"a": "Pa')],
            r'[assistant]<call>f {"unparsed": "{\"a\": \"Pa"}</call>',
        ),
        ("arguments either way", [calling('{"a": "Pa')], '[assistant]<call>f {"a": "Pa</call>'),
        ("arguments either way", [calling('{"a":1}')], '[assistant]<call>f {"a": 1}</call>'),
        ("arguments as text", [calling({"a": "é"})], '[assistant]<call>f {"a": "é"}</call>'),
        ("arguments unfiltered", [calling('{"a":true}')], '[assistant]<call>f {"a":true}</call>'),
        ("calls if null", [calling("{}")], "[assistant]<call>f {}</call>"),
        (
            "calls if null",
            [calling("{}", content="So.")],
            "[assistant]So.[end][assistant]<call>f {}</call>",
        ),
        (
            "one call",
            [calling('{"a": 0}', '{"a": 1}'), result(1), result(0)],
            '[assistant]<call>f {"a": 0}</call>[end][tool]R0[end]'
            '[assistant]<call>f {"a": 1}</call>[end][tool]R1',
        ),
        (
            "ordinary",
            [calling("{}", "{}"), result(1), result(0)],
            "[assistant]<call>f {}</call><call>f {}</call>[end][tool]R0[end][tool]R1",
        ),
        (
            "no tool role",
            [calling("{}"), result(0)],
            '[assistant]<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>[end]'
            "[user]<tool_response>\nR0\n</tool_response>",
        ),
        (
            "ordinary",
            [said("assistant", function_call={"name": "f"}), said("function", "R", name="f")],
            "[assistant]<call>f {}</call>[end][tool]R",
        ),
        ("ordinary", [SYSTEM, said("developer", "Now.")], "[system]Be brief.[end][system]Now."),
        ("one system", [SYSTEM, said("developer", "Now.")], "[system]Be brief.\n\nNow."),
        ("system first", [USER, SYSTEM], "[user]Where?[end][user]Be brief."),
        ("alternates", [USER, USER], "[user]Where?\n\nWhere?"),
        ("ordinary", [said("user", "Hi.", name="Ann")], "[user]Ann: Hi."),
        ("names", [said("user", "Hi.", name="Ann")], "[Ann]Hi."),
        ("ordinary", [said("assistant", refusal="No.")], "[assistant]No."),
        ("ordinary", [said("assistant", "A", reasoning="T")], "[assistant]<think>T</think>A"),
        (
            "ordinary",
            [said("assistant", [{"type": "thinking", "thinking": "T"}, "A"], reasoning="T")],
            "[assistant]<think>T</think>A",
        ),
        ("thinking as a part", [said("assistant", "A", reasoning="T")], "[assistant](T)A"),
        (
            "no thinking",
            [said("assistant", "A", thinking="T")],
            "[assistant]<think>\nT\n</think>\n\nA",
        ),
        ("strips thinking", [said("assistant", "A", reasoning="T")], "[assistant]A"),
        ("queue of calls", [calling("{}"), result(0)], "[assistant]<call>f {}</call>[end][f]R0"),
    ],
    ids=lambda value: value if value in list(TEMPLATES) else "",
)
def test_a_conversation_is_adapted_to_the_templates_trait(trait, messages, expected):
    assert render(TEMPLATES[trait], messages) == f"{expected}[end][assistant]"


def test_a_foreign_call_id_is_mapped_alike_in_the_call_and_its_result():
    prompt = render(TEMPLATES["short ids"], [USER, calling("{}", "{}"), result(1), result(0)])
    first, second = re.findall(r"<call (\w{9})>", prompt)
    assert first != second
    assert f"[tool {second}]R1[end][tool {first}]R0" in prompt


def test_tools_that_the_template_ignores_are_described_in_the_first_user_message():
    assert render(TEMPLATES["no tools"], [SYSTEM, USER], tools=TOOLS) == (
        "[system]Be brief.[end][user]You have these tools:\n"
        '{"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}\n'
        'To call one, write:\n<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call>\n\n'
        "Where?[end][assistant]"
    )


def test_a_parameter_that_the_template_skips_for_its_name_still_reaches_the_prompt():
    source = template(
        tools="{% for t in tools or [] %}{{ t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() if name != 'type' %}"
        "({{ name }}: {{ p.description }}){% endfor %}{% endfor %}"
    )

    def prompt(**properties):
        function = {"name": "f", "parameters": {"properties": properties}}
        return render(source, [USER], tools=[{"function": function}])

    colour = {"description": "Red or blue."}
    assert prompt(kind=colour) == "(kind: Red or blue.)[user]Where?[end][assistant]"
    assert '"type": {"description": "Red or blue."}' in prompt(type=colour)
    assert "Red or blue." in prompt(cars={"items": {"properties": {"type": colour}}})


def test_a_templates_work_on_one_conversation_is_limited(monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_LOOKUPS", 5000)
    quadratic = template(check="{% for other in messages if other.role == 'x' %}{% endfor %}")
    assert render(template(), [USER] * 100).count("Where?") == 100
    assert render(quadratic, [USER] * 10) == render(template(), [USER] * 10)
    with pytest.raises(InvalidRequestError, match="5000 steps"):
        render(quadratic, [USER] * 100)


def test_both_apis_give_the_same_prompt():
    chat_template = ChatTemplate(TEMPLATES["short ids"], SPECIAL_TOKENS)
    for sample in map(any_conversation, range(40)):
        chats = [read(sample.messages, tools=sample.tools) for read in (over_http, over_grpc)]
        assert chat_template.render(chats[0]) == chat_template.render(chats[1])


def test_a_message_of_the_openai_package_is_accepted_as_it_is_and_as_its_dump():
    message = ChatCompletionMessage(**calling("{}", reasoning_content="T"))
    chat_template = ChatTemplate(template(), SPECIAL_TOKENS)
    for chat in (over_http([message.model_dump()]), over_grpc([message])):
        assert "[assistant]<think>T</think><call>f {}</call>" in chat_template.render(chat)


@pytest.mark.parametrize("read", [over_http, over_grpc])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (said("banana", "Hi."), "message 1 has the unknown role 'banana'"),
        (said("user", [{"type": "image_url", "image_url": {"url": "a"}}]), "opens no files"),
        (said("user", [{"image_url": "a"}]), "opens no files"),
        (said("user", "Hi.", images=["a"]), "a part of the type image_url"),
        (said("user", [{"type": "input_audio", "input_audio": {}}]), "takes no audio"),
        (said("assistant", audio={"id": "a"}), "takes no audio"),
        (said("user", [{"type": "video_url"}]), "takes no video"),
        (said("user", [{"type": "file"}]), "takes no files"),
        (said("tool", [{"type": "tool_reference", "name": "f"}]), "unknown type tool_reference"),
        (said("user", [{"type": "text"}]), "without its text"),
        (said("developer", "Hi.", tools=TOOLS), "has tools"),
        (said("assistant", "It is", prefix=True), "continue_final_message"),
        (calling("{}") | {"role": "user"}, "has tool_calls"),
        (said("user", "Hi.", reasoning="T"), "has reasoning_content"),
    ],
)
def test_what_no_template_could_express_is_refused_by_name(read, message, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        read([USER, message])
    assert refusal.value.field == "messages"


@pytest.mark.parametrize("read", [over_http, over_grpc])
def test_a_tools_fields_are_honoured_or_refused_by_name(read):
    assert read([USER], tools=[TOOLS[0] | {"strict": True}]).tools[0].strict
    with pytest.raises(InvalidRequestError, match="defer_loading"):
        read([USER], tools=[TOOLS[0] | {"defer_loading": True}])


@pytest.mark.parametrize(
    ("source", "final", "continued", "cause"),
    [
        (template(messages="messages[-1:]"), USER, False, r"the content of message 0 \(user\)"),
        (
            template(check="{{ raise_exception('Too long.') if loop.index > 2 }}"),
            USER,
            False,
            "Too long.",
        ),
        (template(), calling("{}"), True, "tool calls"),
        (template(), said("assistant", "It is", name="Ann"), True, "name"),
    ],
    ids=["left out", "raised", "continued call", "continued name"],
)
def test_what_this_template_cannot_express_is_named(source, final, continued, cause):
    messages = [USER, said("assistant", "Here."), final]
    with pytest.raises(InvalidRequestError, match=cause):
        render(source, messages, continue_final_message=continued)


def test_a_templates_crash_is_the_clients_fault_only_if_its_variables_caused_it():
    source = template(head="{{ 1 + (step or 0) }}{{ 1 // (messages | length - 3) }}")
    with pytest.raises(InvalidRequestError, match="TypeError") as refusal:
        render(source, [USER], chat_template_kwargs={"step": "a"})
    assert refusal.value.field == "chat_template_kwargs"
    with pytest.raises(RequestError, match=r"server's chat template.*ZeroDivisionError") as failure:
        render(source, [USER, said("assistant", "Here."), USER], chat_template_kwargs={"step": 1})
    assert not isinstance(failure.value, InvalidRequestError)


@pytest.mark.parametrize(
    ("call", "name", "cause"),
    [
        ("<tool_call>\n<function={{ f.name }}>{{ f.arguments | tojson }}", "hermes", "cannot read"),
        (FAMILIES["hermes"][0], "llama3", "the hermes format"),
    ],
)
def test_a_tool_format_that_contradicts_the_template_is_refused_at_start(
    tiny, tmp_path, call, name, cause
):
    (tmp_path / "t.jinja").write_text(template(call=call))
    with pytest.raises(StartupError, match=f"--tool-format {name} contradicts.*{cause}"):
        load(tiny, chat_template=tmp_path / "t.jinja", tool_format=name)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3", '{"name": "f", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {}}]'),
    ],
)
def test_a_template_that_writes_no_calls_gets_them_in_the_chosen_format(tiny, name, call):
    assert load(tiny).tool_format is None
    prompt = load(tiny, tool_format=name).chat_template.render(over_http([USER, calling("{}")]))
    assert f"assistant: {call}</s>" in prompt


def test_a_template_that_only_lists_tools_is_known_by_how_it_does():
    source = template(tools="List of tools: {{ tools | tojson }}", calls="[]")
    prompt = render(source, [USER, calling('{"a": true}')], tools=TOOLS)
    assert "[assistant]<|tool_call_start|>[f(a=True)]<|tool_call_end|>[end]" in prompt


def test_a_template_that_only_explains_hermes_calls_has_that_format():
    tools = '{{ tools | tojson }} Write <tool_call>\n{"name": <function-name>, ...'
    found = ChatTemplate(template(tools=tools, calls="[]"), SPECIAL_TOKENS).tool_format
    assert found is TOOL_FORMATS["hermes"]


def test_tools_that_the_template_ignores_are_to_be_called_in_its_own_format():
    source = template(tools="", call="<|tool_call_start|>[{{ f.name }}({{ f.arguments | first }}=")
    source = source.replace("first }}=", "first }}={{ f.arguments.values() | first }})]")
    assert '<|tool_call_start|>[NAME(PARAMETER="VALUE")]' in render(source, [USER], tools=TOOLS)


def test_kimi_gets_the_ids_that_name_its_calls():
    source = template(
        call="{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}",
        speaker="{{ m.tool_call_id or m.role }}",
    )
    prompt = render(source, [USER, calling("{}"), result(0), calling("{}"), result(0)])
    assert re.findall(r"functions\.f:(\d)", prompt) == ["0", "0", "1", "1"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_renders_as_in_transformers(tiny, tmp_path, encoding):
    source = (
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}é\n{% endfor %}\n"
        "{{ strftime_now('%%') }}{{ eos_token }}{% if tools is not none %}tools{% endif %}\n"
    )
    messages = [SYSTEM, said("user", "Ünï <{{ 7 * 7 }}> & 🙂")]
    (tmp_path / "t.jinja").write_text(source, encoding, newline="\r\n")
    expected = transformers.AutoTokenizer.from_pretrained(tiny).apply_chat_template(
        messages, chat_template=source, tokenize=False
    )
    assert (
        load(tiny, chat_template=tmp_path / "t.jinja").chat_template.render(Conversation(messages))
        == expected
    )


def test_a_template_cannot_leave_its_sandbox(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(StartupError, match="unsafe"):
        load(tiny, chat_template=tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages }}\n{% for %}", "line 2"),
        ("", "not a template"),
        ("These messages are prose.", "not a template"),
        ("{{ messages[0].content + 1 }}", "fails on a simple chat"),
        ('{\n  "chat_template": "{{ messages }}"\n}', "not a template"),
    ],
)
def test_a_broken_template_is_refused_at_start(tiny, tmp_path, source, reason):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(StartupError, match=reason):
        load(tiny, chat_template=tmp_path / "t.jinja")


def test_the_default_of_several_templates_and_special_tokens_stored_as_objects(tiny, tmp_path):
    templates = [
        {"name": "tool_use", "template": template(head="With tools")},
        {"name": "default", "template": template(head="{{ bos_token }}")},
    ]
    changes = {"chat_template": templates, "bos_token": {"content": "<s>", "lstrip": False}}
    folder = copy_with(tiny, tmp_path / "m", "tokenizer_config.json", **changes)
    (folder / "chat_template.jinja").unlink()
    chat_template = load(folder).chat_template
    assert chat_template.render(Conversation([USER])) == "<s>[user]Where?[end][assistant]"
    assert chat_template.render(Conversation([USER], [Tool("f")])).startswith("With tools")


def test_the_template_for_tools_is_read_where_transformers_saves_it(tiny, tmp_path):
    folder, theirs = (
        copy_with(tiny, tmp_path / "m"),
        transformers.AutoTokenizer.from_pretrained(tiny),
    )
    for_tools = template(
        head="With tools", tools="{% for t in tools %}{{ t | tojson }}{% endfor %}"
    )
    theirs.chat_template = {"default": template(), "tool_use": for_tools}
    theirs.save_pretrained(folder)
    for tools in ([], [Tool("f")]):
        given = {"tools": [tool.for_template() for tool in tools] or None}
        expected = theirs.apply_chat_template(
            [USER], add_generation_prompt=True, tokenize=False, **given
        )
        assert load(folder).chat_template.render(Conversation([USER], tools)) == expected
        assert expected.startswith("With tools") == bool(tools)


def test_chat_without_a_template_names_the_flag(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "m")
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        tokenize(Conversation([USER]), load(folder), None)
