"""A chat template for DeepSeek V4, whose repository has Python code in place of one."""

from shardwright_gateway.chat.tool_formats import DSML

ARCHITECTURES = ("deepseek_v4", "deepseek4")  # in config.json, and in a GGUF

_TOOLS_SECTION = f"""## Tools

You can use tools to answer the user. To invoke them, write a "<{DSML}tool_calls>" block in this form:

<{DSML}tool_calls>
<{DSML}invoke name="$TOOL_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$OTHER_TOOL_NAME">
...
</{DSML}invoke>
</{DSML}tool_calls>

Calls that do not depend on each other can go in one block, each in an invoke of its own.

Write a string as it is, with `string="true"`. Write any other value as JSON, with `string="false"`.

Finish any reasoning with </think> before you invoke a tool or answer.

### Available Tool Schemas

"""
_AFTER_TOOLS = "\nInvoke only the tools listed above, and give each exactly the parameters that its schema allows.\n"

# Users' messages and tools' results that follow each other share a turn. Earlier reasoning is shown only with tools.
_SOURCE = r"""
{{- bos_token }}
{%- set systems = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- set shows_reasoning = tools or turns | selectattr('role', 'eq', 'tool') | list %}
{{- systems }}
{%- if tools %}
    {{- ('\n\n' if systems else '') + tools_section }}
    {%- for tool in tools %}{{ tool.function | tojson }}{{ '\n' }}{% endfor %}
    {{- after_tools }}
{%- endif %}
{%- for m in turns %}
    {%- if m.role != 'assistant' %}
        {{- '<¦User¦>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' }}
        {{- '<tool_result>' + m.content + '</tool_result>' if m.role == 'tool' else m.content }}
    {%- else %}
        {{- '<¦Assistant¦>' }}
        {%- if enable_thinking and (shows_reasoning or loop.last) %}
            {{- '<think>' + (m.reasoning_content or '') }}
        {%- endif %}
        {{- '</think>' + m.content }}
        {%- if m.tool_calls %}
            {{- '\n\n<¦DSML¦tool_calls>\n' }}
            {%- for call in m.tool_calls %}
                {{- '<¦DSML¦invoke name="' + call.function.name + '">\n' }}
                {%- for key, value in call.function.arguments.items() %}
                    {{- '<¦DSML¦parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
                    {{- (value if value is string else value | tojson) + '</¦DSML¦parameter>\n' }}
                {%- else %}
                    {{- '\n' }}
                {%- endfor %}
                {{- '</¦DSML¦invoke>\n' }}
            {%- endfor %}
            {{- '</¦DSML¦tool_calls>' }}
        {%- endif %}
        {{- '<¦end▁of▁sentence¦>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<¦Assistant¦>' + ('<think>' if enable_thinking else '</think>') }}
{%- endif %}
""".replace("¦", "\uff5c")  # the markers have a full-width bar, which looks like an ordinary one

TEMPLATE = (
    f"{{%- set tools_section = {_TOOLS_SECTION!r} %}}"
    f"{{%- set after_tools = {_AFTER_TOOLS!r} %}}"
    "{%- set enable_thinking = thinking if thinking is defined else enable_thinking %}" + _SOURCE
)
