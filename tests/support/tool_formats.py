"""A small chat template for each tool format, and models that have a template's markers."""

import re

import tokenizers

from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel
from tests.support.chat_templates import templates_to_test
from tests.support.checkpoints import copy_with

_THINK = "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson if v is boolean else v }}{% endif %}{% endmacro %}"
)


def _each(argument, between=""):
    comma = f"{{{{ '{between}' if not loop.last }}}}"
    return f"{{% for k, v in f.arguments | items %}}{argument}{comma}{{% endfor %}}"


def _template(call, before="", between="", after="", thinking=_THINK, head="", text=None):
    source = (
        f"{head}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}"
        f"<|turn|>{{{{ m.role }}}}:{thinking}{text or '{{ m.content }}'}"
        f"{{% if m.tool_calls %}}{before}{{% for call in m.tool_calls %}}"
        f"{{% set f = call.function %}}{call}{{% if not loop.last %}}{between}{{% endif %}}"
        f"{{% endfor %}}{after}{{% endif %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # which Jinja would drop after a block


def _dsml(tag):
    parameter = (
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        f"{_VALUE}</｜DSML｜parameter>\n"
    )
    call = f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{_each(parameter)}</｜DSML｜invoke>\n'
    return _template(call, f"<｜DSML｜{tag}>\n", after=f"</｜DSML｜{tag}>")


def _glm(gap):
    argument = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{_VALUE}</arg_value>{gap}"
    call = f"<tool_call>{{{{ f.name }}}}{gap}{_each(argument)}</tool_call>"
    thinking = f"{{% if m.reasoning_content %}}{gap}{_THINK}{{% endif %}}"
    return _template(call, between=gap, thinking=thinking)


def _deepseek(call, between=""):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return _template(call, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")


_PRINTED = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
TEMPLATES = {
    "hermes": _template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n"),
    "llama3": _template(f'{{"name": "{{{{ f.name }}}}", "parameters": {_JSON}}}', between="; "),
    "mistral": _template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON,
        thinking="{{ '[THINK]' ~ m.reasoning_content ~ '[/THINK]' if m.reasoning_content }}",
    ),
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n" + _PRINTED + "\n</parameter>\n")
        + "</function>\n</tool_call>\n"
    ),
    "deepseek_v3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _JSON + "\n```", "\n"
    ),
    "deepseek_v31": _deepseek("{{ f.name }}<｜tool▁sep｜>" + _JSON),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "kimi_k2": _template(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax_m2": _template(
        '<invoke name="{{ f.name }}">\n'
        + _each('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
        + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thinking="{{ '<|channel>thought ' ~ m.reasoning ~ '<channel|>' if m.reasoning }}",
        head=_GEMMA_VALUE,
    ),
    "lfm2": _template(
        "{{ f.name }}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    "harmony": _template(
        "{{ raise_exception('One call.') if loop.length > 1 }}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON + "<|call|>",
        thinking="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant{% endif %}",
        text="{{ '<|channel|>final<|message|>' if m.role == 'assistant' and not m.tool_calls }}"
        "{{ m.content }}",
    ),
}
FORMAT_TEMPLATES = templates_to_test(TEMPLATES)

# What real tokenizers have as single tokens. The tags inside Qwen's and MiniMax's calls are not.
_TOKEN = re.compile(
    r"｜DSML｜|<[|｜](?!DSML)[^<>\s']+>|<\w+\|>|\[[/A-Z_]{4,}\]"
    r"|</?(?:think|(?:minimax:)?tool_call|arg_key|arg_value)>"
)
_UNSHOWN = {
    "</think>": ["<think>"],
    "<|channel|>": ["<|constrain|>"],
    "List of tools: ": ["<|tool_call_start|>", "<|tool_call_end|>"],
}


# As Qwen's do, it opens the thinking of a reply, and drops it once the user has spoken again.
REWRITING_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% set later = messages[loop.index :] | map(attribute='role') %}"
    "{% if m.role == 'assistant' and 'user' not in later %}"
    "<think> {{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call> {{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:<think> {% endif %}"
)


def model_with(tiny, folder, source, markers="special", **settings):
    """The template's markers are "special" tokens, other "added" ones, or just "text"."""
    copy_with(tiny, folder)
    (folder / "chat_template.jinja").write_text(source)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    found = _TOKEN.findall(source) + [t for key in _UNSHOWN if key in source for t in _UNSHOWN[key]]
    if markers != "text":
        add = tokenizer.add_special_tokens if markers == "special" else tokenizer.add_tokens
        add(sorted(set(found)))
    tokenizer.save(str(folder / "tokenizer.json"))
    return ServedModel.load(ServingSettings(model=str(folder), **settings))
