"""From a request to its prompts' tokens."""

from collections.abc import Collection
from dataclasses import dataclass

from shardwright.records import Json
from shardwright_gateway.body_limits import weigh
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.chat.tool_formats import teach
from shardwright_gateway.dialects.requests import Chat, ChatRequest, CompletionRequest
from shardwright_gateway.errors import ApiError
from shardwright_gateway.model import Model

MAX_CHARACTERS, CHARACTERS_PER_TOKEN = 2**20, 8  # of one text: whichever allows more
_SLICE_CHARACTERS = 32768
_SEAM_TOKENS = 16  # more than cutting a text in two can add


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str


def tokenize(model: Model, request: ChatRequest | CompletionRequest, context: int) -> list[Prompt]:
    if isinstance(request, ChatRequest):
        return [_prompt(model, render(model, request), context, special_tokens=False)]  # the template writes its own
    return [_prompt(model, given, context, request.add_special_tokens) for given in request.prompt]


def render(model: Model, chat: Chat) -> str:
    if (template := model.template) is None:
        raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
    texts = [call.function.arguments for message in chat.messages for call in message.tool_calls]
    weigh(",".join(text for text in texts if isinstance(text, str)).encode())  # JSON in strings has the same limits
    messages = [message.for_template() for message in chat.messages]
    tools = [tool.model_dump() for tool in chat.tools] if chat.functions else []
    if template.calling is None and tools:
        message = "this model's way of calling tools is not supported, only those of Llama, Qwen and Mistral"
        raise ApiError(400, f"{message}; leave tools out", "tools", "unsupported_parameter")
    if template.calling and template.calling.is_taught:
        messages, tools = teach(messages, tools), []
    settings = {"add_generation_prompt": chat.add_generation_prompt} | _effort(template, chat)
    text = template.render(messages, tools, settings | chat.chat_template_kwargs)
    return text.encode(errors="replace").decode()  # a call's arguments can hold half of a surrogate pair


def encode(model: Model, text: str, most: int, special_tokens: bool) -> list[int] | None:
    """None for a text that is far over `most` tokens."""

    def ids_of(piece: str) -> list[int]:
        # The batch form lets other threads run meanwhile.
        return list(model.tokenizer.encode_batch_fast([piece], add_special_tokens=special_tokens)[0].ids)

    # Tokenizing takes hundreds of bytes for each character, so a text that is far too long is found out in slices.
    at_least, longest = 0, max(MAX_CHARACTERS, CHARACTERS_PER_TOKEN * most)
    for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        at_least += len(ids_of(text[end - _SLICE_CHARACTERS : end])) - _SEAM_TOKENS
        if at_least > most:
            return None
        if end >= longest:  # such as white space, which has very long tokens
            message = f"the prompt is longer than the limit of {longest} characters; shorten it"
            raise ApiError(400, message, "prompt", "context_length_exceeded")
    return ids_of(text)


def check_ids(model: Model, ids: Collection[int], param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.profile.vocab_size:
        raise ApiError(400, f"{param}: token ids must be from 0 to {model.profile.vocab_size - 1}", param)


def _effort(template: ChatTemplate, chat: Chat) -> Json:
    effort = chat.reasoning_effort
    if effort is None or (effort == "none" and not template.thinking):
        return {}
    if not template.variables & {"reasoning_effort", "enable_thinking"}:
        message = "this model's chat template has no setting for reasoning; leave reasoning_effort out"
        raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


def _prompt(model: Model, given: str | list[int], context: int, special_tokens: bool) -> Prompt:
    ids = encode(model, given, context, special_tokens) if isinstance(given, str) else given
    if ids is None or len(ids) >= context:
        message = (
            f"the prompt has {len(ids) if ids else f'over {context}'} tokens, which leaves no room for an answer in a "
            f"context of {context}; shorten it, or raise spec.model.maxSeqLen"
        )
        raise ApiError(400, message, "prompt", "context_length_exceeded")
    if not ids:
        raise ApiError(400, "the prompt is empty", "prompt")
    check_ids(model, ids, "prompt")
    return Prompt(ids, given if isinstance(given, str) else model.spelling.whole(ids))
