"""The OpenAPI document as a web page that needs no script and no other host."""

import json

import jinja2

from splitserve.router.core.json_input import Json

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ info.title }} API</title>
<style>
  :root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
  body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
  table { border-collapse: collapse; width: 100% }
  th, td { border-top: 1px solid #8884; padding: .3rem 1rem .3rem 0; text-align: left }
  td { vertical-align: top }
  pre { background: #8882; padding: .6rem; white-space: pre-wrap }
</style>
{% macro kind(schema) -%}
  {% if "$ref" in schema -%}
    {% set name = schema["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
  {%- elif "anyOf" in schema or "oneOf" in schema -%}
    {% for member in schema.anyOf or schema.oneOf if member.type != "null" -%}
      {{ kind(member) }}{{ "" if loop.last else " or " }}
    {%- endfor %}
  {%- elif "enum" in schema or "const" in schema -%}
    <code>{{ (schema.enum or [schema.const]) | join(" | ") }}</code>
  {%- elif schema.type == "array" -%}
    [{{ kind(schema["items"]) }}]
  {%- elif schema.additionalProperties is mapping -%}
    {string: {{ kind(schema.additionalProperties) }}}
  {%- else -%}
    {{ schema.type or "JSON" }}
  {%- endif %}
{%- endmacro %}
<h1>{{ info.title }} {{ info.version }}</h1>
<p>{{ info.description }} This page shows <a href="openapi.json">openapi.json</a>.</p>
<h2>Routes</h2>
{% for path, methods in paths.items() %}{% for method, route in methods.items() %}
<h3><code>{{ method | upper }} {{ path }}</code></h3>
<p>{{ route.summary }}
{% for p in route.parameters %}Takes <code>{{ p.name }}</code> in the {{ p.in }}. {% endfor %}
{% set body = route.requestBody and route.requestBody.content["application/json"] %}
{% if body %}Takes {{ kind(body.schema) }}. {% endif %}
{% set media, answer = route.responses["200"].content.items() | first %}
Gives {{ kind(answer.schema) if "schema" in answer else media }}, or
{{ kind(route.responses.default.content["application/json"].schema) }}.</p>
{% if body %}<pre>{{ dumps(body.example) }}</pre>{% endif %}
{% endfor %}{% endfor %}
<h2>Objects</h2>
{% for name, schema in components.schemas.items() %}
<h3 id="{{ name }}">{{ name }}</h3>
<table>
<tr><th>Field<th>Type<th>Meaning
{% for field, value in schema.properties.items() %}
<tr><td><code>{{ field }}</code>{{ " (required)" if field in schema.required }}
<td>{{ kind(value) }}<td>{{ value.description }}
{% endfor %}
</table>
{% endfor %}
</html>
"""


def render_page(document: Json) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    return environment.from_string(_PAGE).render(document, dumps=json.dumps)
