"""Chat templates for those of Mistral's GGUF files that hold only a format's name where the template should be."""

# The system prompt has markers of its own.
_SYSTEM_APART = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ '[SYSTEM_PROMPT]' + space + m.content + '[/SYSTEM_PROMPT]' }}"
    "{% elif m.role == 'assistant' %}{{ space + m.content + eos_token }}"
    "{% else %}{{ '[INST]' + space + m.content + '[/INST]' }}{% endif %}{% endfor %}"
)
# The system prompt goes at the start of the user's message.
_SYSTEM_IN_USER = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ space + m.content | trim + eos_token }}{% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}{{ before + '[INST]' + space }}{% endif %}"
    "{{ m.content + ('\\n\\n' if m.role == 'system' else before + '[/INST]') }}{% endif %}{% endfor %}"
)


def _with_spacing(template: str, space: str = "", before: str = "") -> str:
    """Sets what goes after a marker (`space`) and in front of one (`before`), in which the versions differ."""
    return f"{{% set space, before = {space!r}, {before!r} %}}{template}"


BY_NAME = {
    "mistral-v1": _with_spacing(_SYSTEM_IN_USER, " ", " "),
    "mistral-v3": _with_spacing(_SYSTEM_IN_USER, " "),
    "mistral-v3-tekken": _with_spacing(_SYSTEM_IN_USER),
    "mistral-v7": _with_spacing(_SYSTEM_APART, " "),
    "mistral-v7-tekken": _with_spacing(_SYSTEM_APART),
}
