"""Each family's tool calls, written out here without the gateway's descriptions, and a way to answer without HTTP."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from shardwright_gateway.dialects.chat_completions import ChatRequest
from shardwright_gateway.processing.deltas import merge_deltas
from shardwright_gateway.processing.input import prepare
from tests.support.scripted import Scripted

QUOTE = '<|"|>'
DEEPSEEK_TOKENS = tuple(
    f"<\uff5ctool▁{word}\uff5c>" for word in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
DSML = "\uff5cDSML\uff5c"
HELLO = [{"role": "user", "content": "Hello"}]
_SHOWS_ALL = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_texts(arguments):
    return [(key, value if isinstance(value, str) else as_json(value)) for key, value in arguments.items()]


def glm_call(name, arguments, gap):
    pairs = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in as_texts(arguments))
    return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"


def minimax_call(name, arguments):
    parameters = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in as_texts(arguments))
    return f'<minimax:tool_call>\n<invoke name="{name}">\n{parameters}</invoke>\n</minimax:tool_call>'


def deepseek_call(name, arguments):
    calls_begin, call_begin, separator, call_end, calls_end = DEEPSEEK_TOKENS
    return f"{calls_begin}{call_begin}{name}{separator}{as_json(arguments)}{call_end}{calls_end}"


def dsml_call(name, arguments):
    parameters = "\n".join(
        f'<{DSML}parameter name="{key}" string="{as_json(isinstance(arguments[key], str))}">{text}</{DSML}parameter>'
        for key, text in as_texts(arguments)
    )
    return f'<{DSML}tool_calls>\n<{DSML}invoke name="{name}">\n{parameters}\n</{DSML}invoke>\n</{DSML}tool_calls>'


def xml_call(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in as_texts(arguments))
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else as_json(value)


def harmony_call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{as_json(arguments)}"


@dataclass(frozen=True)
class Family:
    sign: str  # what gives it away in a template
    call: Callable[[str, dict], str] = field(repr=False)
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    before_text: str = ""
    text_before_call: str = "{}"


_QWEN_TOKENS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_GLM_TOKENS = (*_QWEN_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
FAMILIES = {
    "hermes": Family(
        "<tool_call><think>",
        lambda name, arguments: f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>",
        added=_QWEN_TOKENS,
    ),
    "xml": Family("<tool_call><function=<parameter=<think>", xml_call, added=_QWEN_TOKENS),
    "glm-4.5": Family("<tool_call></arg_key>\n<arg_key><think>", partial(glm_call, gap="\n"), added=_GLM_TOKENS),
    "glm-4.7": Family("<tool_call></arg_key><arg_value><think>", partial(glm_call, gap=""), added=_GLM_TOKENS),
    "deepseek": Family(DEEPSEEK_TOKENS[2] + "<think>", deepseek_call, added=DEEPSEEK_TOKENS),
    "dsml": Family(f"{DSML}tool_calls><think>", dsml_call, added=(DSML, "<think>", "</think>")),
    "minimax": Family(
        "<minimax:tool_call><invoke name=<think>", minimax_call, added=("<minimax:tool_call>", "</minimax:tool_call>")
    ),
    "granite": Family(
        "<|tool_call|><|start_of_role|><response></response>",
        lambda name, arguments: f"<|tool_call|>{as_json([{'name': name, 'arguments': arguments}])}",
        ("<|tool_call|>",),
    ),
    "nemotron": Family(
        "<TOOLCALL><think>",
        lambda name, arguments: f"<TOOLCALL>{as_json([{'name': name, 'arguments': arguments}])}</TOOLCALL>",
    ),
    "llama": Family(
        "<|start_header_id|>",
        lambda name, arguments: f"<|python_tag|>{as_json({'name': name, 'parameters': arguments})}",
        ("<|python_tag|>",),
    ),
    "mistral": Family(
        "[TOOL_CALLS][ARGS]",
        lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{as_json(arguments)}",
        ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    ),
    "gemma": Family(
        "<|tool_call><channel|>",
        lambda name, arguments: f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>",
        ("<|tool_call>", "<tool_call|>", QUOTE, "<|channel>", "<channel|>", "<|tool_response>"),
    ),
    "harmony": Family(
        "<|channel|>",
        harmony_call,
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
        before_text="<|channel|>final<|message|>",
        text_before_call="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
}


@cache
def scripted(name):
    """Returns the one scripted model of a family."""
    family = FAMILIES[name]
    with TemporaryDirectory() as folder:
        return Scripted(Path(folder), f"{{# {family.sign} #}}{_SHOWS_ALL}", family.special, family.added)


def tool(properties, required=(), name="write", strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(required), **keywords}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def new_choice(name, messages=HELLO, **options):
    request = ChatRequest(messages=messages, **options).to_generation_request()
    (choice,) = prepare(scripted(name).model, request, 2**20, b"")
    return choice


def tokens_of(name, *texts):
    """Every second text is spelled out a character at a time, so that no marker in it becomes its token."""
    tokenizer = scripted(name).model.tokenizer
    pieces = [piece for at, text in enumerate(texts) for piece in (text if at % 2 else [text])]
    return [token for piece in pieces for token in tokenizer.encode(piece).ids]


def run(choice, tokens):
    """Returns the deltas for these tokens. Unless the last is a stop token, the answer is cut off after them."""
    deltas = []
    for token in [*tokens, None]:
        deltas += choice.process(token)
        if deltas[-1].finish_reason:
            break
    return deltas


def answer(name, *texts, **options):
    """Returns the whole answer for texts as in `tokens_of`, and a stop token."""
    return merge_deltas(run(new_choice(name, **options), tokens_of(name, *texts) + tokens_of(name, "<eos>")))[0]


def calls_of(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]


def grammar_of(name, **options):
    """Returns a function that tells whether the request's grammar allows a text as a whole answer."""
    matcher = new_choice(name, **options).sequence.guide.matcher

    def allows(*texts):
        copy = matcher.deep_copy()
        return copy.consume_tokens(tokens_of(name, *texts)) and copy.is_accepting()

    return allows
