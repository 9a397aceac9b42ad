"""OpenAI's Chat Completions API, at /v1/chat/completions."""

from shardwright.records import Json
from shardwright_gateway.chat.tool_parser import ParsedToolCall
from shardwright_gateway.dialects.openai_reply import MIN_LOGPROB, OpenAiReply
from shardwright_gateway.processing.deltas import ChoiceDelta, FinishReason, TokenWithLogprobs


class ChatReply(OpenAiReply):
    """A chat completion, or its stream of chunks."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def _whole_choice(self, choice: ChoiceDelta) -> Json:
        message = {"role": "assistant", "content": None if choice.tool_calls else "", **_text_fields(choice)}
        if choice.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
        logprobs = self._logprobs(choice.logprobs) if self._has_logprobs else None
        return {"index": choice.index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _streamed_choices(self, delta: ChoiceDelta, is_first: bool) -> list[Json]:
        choices = []
        fields = _text_fields(delta)
        if delta.tool_calls:
            fields["tool_calls"] = [{"index": index, **_tool_call(call)} for index, call in enumerate(delta.tool_calls)]
        if is_first:
            opening = {"role": "assistant", "content": ""}
            if delta.logprobs:  # the openai package counts the logprobs of a first chunk twice
                choices.append(_chunk_choice(delta.index, opening))
            else:
                fields = opening | fields
        if delta.logprobs:
            choices.append(_chunk_choice(delta.index, fields, self._logprobs(delta.logprobs)))
        elif fields:
            choices.append(_chunk_choice(delta.index, fields))
        if delta.finish_reason:
            choices.append(_chunk_choice(delta.index, {}, finish_reason=delta.finish_reason))
        return choices

    def _logprobs(self, tokens: list[TokenWithLogprobs]) -> Json:
        content = []
        for token, logprobs, _ in tokens:
            if logprobs:
                top = [self._logprob(other, logprob) for other, logprob in logprobs.top_logprobs]
                content.append(self._logprob(token, logprobs.logprob) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _logprob(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token_bytes.text_of(token),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(self._token_bytes.bytes_of(token)),
        }


def _chunk_choice(
    index: int, fields: Json, logprobs: Json | None = None, finish_reason: FinishReason | None = None
) -> Json:
    return {"index": index, "delta": fields, "logprobs": logprobs, "finish_reason": finish_reason}


def _text_fields(delta: ChoiceDelta) -> Json:
    fields = {}
    if delta.content:
        fields["content"] = delta.content
    if delta.reasoning:  # clients know it by either name
        fields["reasoning"] = delta.reasoning
        fields["reasoning_content"] = delta.reasoning
    return fields


def _tool_call(call: ParsedToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
