"""From a request to its prompt's tokens."""

from shardwright_gateway.errors import ApiError
from shardwright_gateway.model import Model
from shardwright_gateway.requests import ChatRequest, CompletionRequest

_SLICE_CHARACTERS = 32768
_SEAM_TOKENS = 16  # more than cutting a text in two can add


def tokenize(model: Model, request: ChatRequest | CompletionRequest, context: int) -> list[int]:
    if isinstance(request, ChatRequest):
        if model.template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", "messages")
        text = model.template.render([message.for_template() for message in request.messages])
        ids = _encode(model, text, context, special_tokens=False)  # the template writes its own
    elif isinstance(request.prompt, str):
        ids = _encode(model, request.prompt, context, special_tokens=True)
    else:
        ids = request.prompt
    if not ids:
        raise ApiError(400, "the prompt is empty", "prompt")
    if len(ids) >= context:
        raise _too_long(str(len(ids)), context)
    if not 0 <= min(ids) <= max(ids) < model.profile.vocab_size:
        raise ApiError(400, f"token ids must be from 0 to {model.profile.vocab_size - 1}", "prompt")
    return ids


def _encode(model: Model, text: str, context: int, special_tokens: bool) -> list[int]:
    def encode(piece: str) -> list[int]:
        # The batch form lets other threads run meanwhile.
        return list(model.tokenizer.encode_batch_fast([piece], add_special_tokens=special_tokens)[0].ids)

    # Tokenizing takes hundreds of bytes for each character, so a text that is far too long is found out in slices.
    at_least = 0
    for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        at_least += len(encode(text[end - _SLICE_CHARACTERS : end])) - _SEAM_TOKENS
        if at_least > context:
            raise _too_long(f"over {at_least}", context)
    return encode(text)


def _too_long(tokens: str, context: int) -> ApiError:
    message = (
        f"the prompt has {tokens} tokens, which leaves no room for an answer in a context of {context}; "
        "shorten it, or raise spec.model.maxSeqLen"
    )
    return ApiError(400, message, "prompt", "context_length_exceeded")
