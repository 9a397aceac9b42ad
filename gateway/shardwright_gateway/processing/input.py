"""A request made ready for one model: a choice for each prompt and each of `n`. It is slow, and runs in a thread."""

import secrets
from dataclasses import replace

from shardwright.protocol.sampling_params import NO_LOGPROBS, LogitsParams, Penalties, SamplingParams
from shardwright_gateway.dialects.requests import ChatRequest, CompletionRequest, SamplingDefaults
from shardwright_gateway.engine.scheduler import Sequence
from shardwright_gateway.errors import ApiError
from shardwright_gateway.model import Model
from shardwright_gateway.processing.output import Choice
from shardwright_gateway.processing.prompts import Prompt, check_ids, tokenize
from shardwright_gateway.structured_output.grammar import OutputConstraint
from shardwright_gateway.structured_output.guide import Guide

MAX_SCORES = 2**19
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the second choice of seed 1 is not the first of seed 2


def prepare(model: Model, request: ChatRequest | CompletionRequest, context: int, scope: bytes) -> list[Choice]:
    prompts, alternatives = tokenize(model, request, context), request.alternatives
    check_ids(model, request.logit_bias, "logit_bias")
    scores_prompt = isinstance(request, CompletionRequest) and request.echo and alternatives is not None
    limit = _token_limit(request, prompts, context, scores_prompt)

    draw = model.defaults.model_copy(
        update=request.model_dump(include=set(SamplingDefaults.model_fields), exclude_unset=True)
    )
    sampling = SamplingParams(draw.temperature, draw.top_p, 0, max(draw.top_k, 0), draw.min_p)
    steering = LogitsParams(
        prompt=0,
        penalties=Penalties(request.presence_penalty, request.frequency_penalty, draw.repetition_penalty),
        bias=tuple(request.logit_bias.items()),
        top_logprobs=NO_LOGPROBS if alternatives is None else alternatives,
    )
    form = _form(model, request, prompts[0])
    matcher = model.grammars.matcher(form) if form.is_enforced else None
    stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else model.stop_ids)
    stop_ids = stop_ids.union(model.grammars.table().eos_tokens if matcher else ())
    allowed = matcher.compute_bitmask() if matcher else b""

    choices: list[Choice] = []
    for prompt in prompts:
        for number in range(request.n):
            length, own = len(prompt.ids), secrets.randbits(64) if request.seed is None else request.seed
            seeded = replace(sampling, seed=(own + number * _SEED_STRIDE) % 2**64)
            sequence = Sequence(list(prompt.ids), min(length + limit, context), seeded, stop_ids, scope=scope)
            sequence.rewinds = not model.profile.is_recurrent
            if matcher or steering != LogitsParams(0):
                sequence.guide = Guide(replace(steering, prompt=length), 1 if scores_prompt else length)
                sequence.guide.matcher, sequence.guide.allowed = matcher, allowed
            choices.append(Choice(len(choices), model.spelling, request, prompt, form, sequence))
    return choices


def _token_limit(request: ChatRequest | CompletionRequest, prompts: list[Prompt], context: int, echoes: bool) -> int:
    # With max_tokens 0 one token is still drawn, and dropped: a sequence ends on a token.
    limit = context if request.token_limit is None else max(min(request.token_limit, context), 1)
    if request.alternatives is None:
        return limit
    positions = MAX_SCORES // (request.n * (request.alternatives + 1))
    room = (positions - echoes * sum(len(prompt.ids) for prompt in prompts)) // len(prompts)
    if room < (1 if request.token_limit is None else limit):
        message = f"it could give over {MAX_SCORES} logprobs; ask for fewer tokens, choices, prompts or alternatives"
        raise ApiError(400, message, "logprobs")
    return min(limit, room)


def _form(model: Model, request: ChatRequest | CompletionRequest, prompt: Prompt) -> OutputConstraint:
    if not (isinstance(request, ChatRequest) and model.template):
        return OutputConstraint(request.response_format.wanted)
    thinking, end = model.template.thinking, prompt.text.rstrip()
    if thinking and not thinking.lead and end.endswith(thinking.closing):  # the template has switched it off
        thinking = None
    return OutputConstraint(
        schema=request.response_format.wanted,
        thinking=thinking,
        is_thinking=thinking is not None and end.endswith(thinking.opening),
        calling=model.template.calling,
        functions=request.functions,
        must_call=request.must_call,
        many_calls=request.parallel_tool_calls and isinstance(request.tool_choice, str),
    )
