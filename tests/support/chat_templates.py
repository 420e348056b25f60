"""Small chat templates, each with one trait that published ones have."""

import os
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

_FRAME = (
    "{head}{tools}{{% for m in {messages} %}}{check}{{% if {shown} %}}[{speaker}]"
    "{thinking}{content}{{% for call in {calls} %}}{{% set f = call.function %}}{call}"
    "{{% endfor %}}[end]{{% endif %}}{{% endfor %}}"
    "{{% if add_generation_prompt %}}[assistant]{{% endif %}}"
)
_ORDINARY = {
    "head": "",
    "tools": "{{ tools | tojson if tools }}",
    "messages": "messages",
    "check": "",
    "shown": "true",
    "speaker": "{{ m.role }}",
    "thinking": "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
    "content": "{{ m.content }}",
    "calls": "m.tool_calls or []",
    "call": "<call>{{ f.name }} {{ f.arguments | tojson }}</call>",
}


def template(**changes):
    return _FRAME.format(**_ORDINARY | changes)


def _refuse(condition):
    return f"{{{{ raise_exception('Not so.') if {condition} }}}}"


_COUNT_TURNS = (
    "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + _refuse("(m.role == 'user') != (seen.turns is even)")
    + "{% set seen.turns = seen.turns + 1 %}{% endif %}"
)
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '(' ~ part.thinking ~ ')' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}"
)
TEMPLATES = {
    "ordinary": template(),
    "names": template(speaker="{{ m.name or m.role }}"),
    "trims": template(content="{{ m.content | trim }}"),
    "arguments as text": template(call="<call>{{ f.name + ' ' + f.arguments }}</call>"),
    "arguments unfiltered": template(call="<call>{{ f.name }} {{ f.arguments }}</call>"),
    "arguments either way": template(
        call="<call>{{ f.name }} "
        "{{ f.arguments if f.arguments is string else f.arguments | tojson }}</call>"
    ),
    "arguments one by one": template(
        call="<call {{ f.name }}>{% for k, v in f.arguments | items %}{{ k }}={{ v }};{% endfor %}"
    ),
    "calls if null": template(
        content="{{ m.content or '' }}", calls="(m.tool_calls if m.content is none else [])"
    ),
    "calls hide text": template(content="{{ m.content if not m.tool_calls }}"),
    "calls hide text, and no thinking": template(
        thinking="", content="{{ m.content if not m.tool_calls }}"
    ),
    "one call": template(check=_refuse("m.tool_calls and m.tool_calls | length > 1")),
    "first call only": template(calls="(m.tool_calls or [])[:1]"),
    "short ids": template(
        check=_refuse("m.role == 'tool' and m.tool_call_id | length != 9"),
        speaker="{{ m.role }}{{ ' ' ~ m.tool_call_id if m.tool_call_id }}",
        call=_refuse("call.id | length != 9") + "<call {{ call.id }}>{{ f | tojson }}",
    ),
    "queue of calls": template(
        head="{% set queue = [] %}",
        speaker="{{ queue.pop(0) if m.role == 'tool' and queue else m.role }}",
        call="{% set _ = queue.append(f.name) %}" + _ORDINARY["call"],
    ),
    "results after calls": template(shown="m.role != 'tool' or (loop.previtem or {}).tool_calls"),
    "no tools": template(tools="", calls="[]"),
    "no tool role": template(tools="", calls="[]", check=_refuse("m.role == 'tool'")),
    "loops over tools": template(tools="{% for tool in tools %}{{ tool | tojson }}{% endfor %}"),
    "one system": template(shown="m.role != 'system' or loop.first"),
    "system first": template(check=_refuse("m.role == 'system' and not loop.first")),
    "no system": template(check=_refuse("m.role == 'system'")),
    "system if a user is last": template(shown="m.role != 'system' or messages[-1].role == 'user'"),
    "needs a system": template(head=_refuse("messages[0].role != 'system'")),
    "needs a user": template(head=_refuse("'user' not in messages | map(attribute='role')")),
    "alternates": template(head="{% set seen = namespace(turns=0) %}", check=_COUNT_TURNS),
    "no empty reply": template(
        check=_refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")
    ),
    "no thinking": template(thinking=""),
    "thinking as a part": template(thinking="", content=_PARTS),
    "thinking by another name": template(thinking="{{ '(' ~ m.thinking ~ ')' if m.thinking }}"),
    "always thinks": template(
        thinking="{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}"
    ),
    "strips thinking": template(thinking="", content="{{ m.content.split('</think>')[-1] }}"),
}


def templates_to_test(ours=TEMPLATES):
    """Ours, or those in the folder that CHAT_TEMPLATES names."""
    if folder := os.environ.get("CHAT_TEMPLATES"):
        found = {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}
        assert found, f"{folder} has no .jinja file"
        return found
    return ours


def transformers_prompt(source, messages, **options):
    [prompt], _ = render_jinja_template(
        [messages], chat_template=source, **SPECIAL_TOKENS, **options
    )
    return prompt
