"""Some of Mistral's GGUF files hold the name of a chat format where the template should be."""

# With the system prompt in a turn of its own.
_APART = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ '[SYSTEM_PROMPT]' + space + m.content + '[/SYSTEM_PROMPT]' }}"
    "{% elif m.role == 'assistant' %}{{ space + m.content + eos_token }}"
    "{% else %}{{ '[INST]' + space + m.content + '[/INST]' }}{% endif %}{% endfor %}"
)
# With it at the start of the user's.
_WITHIN = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ space + m.content | trim + eos_token }}{% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}{{ before + '[INST]' + space }}{% endif %}"
    "{{ m.content + ('\\n\\n' if m.role == 'system' else before + '[/INST]') }}{% endif %}{% endfor %}"
)


def _spaced(template: str, space: str = "", before: str = "") -> str:
    return f"{{% set space, before = {space!r}, {before!r} %}}{template}"


BY_NAME = {
    "mistral-v1": _spaced(_WITHIN, " ", " "),
    "mistral-v3": _spaced(_WITHIN, " "),
    "mistral-v3-tekken": _spaced(_WITHIN),
    "mistral-v7": _spaced(_APART, " "),
    "mistral-v7-tekken": _spaced(_APART),
}
