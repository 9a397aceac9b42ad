"""The drafter behind the scheduler, on real weights. A model that drafts for itself should always be right."""

import itertools
import json
import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from shardwright.api.capacity import RECURRENT_DRAFT_TOKENS, ShardCapacity, draft_capacity
from shardwright.protocol.drafts import DraftParams
from shardwright.protocol.frames import MUST_WAIT, BatchEntry, Release, Step, StepResult
from shardwright.protocol.sampling_params import LogitsParams, Penalties, SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.speculation.speculator import DrafterKind, SpeculationTerms
from shardwright_gateway.structured_output.guide import Guide, Lookahead
from shardwright_worker import ggml
from shardwright_worker.drafting.draft_model import DraftModelSource
from shardwright_worker.drafting.drafter import Drafter
from shardwright_worker.runner.batch import BatchRunner
from tests.support import engine, models, mtp_models

CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=2048)
CONFIG = models.TINY | {"vocab_size": 320, "max_position_embeddings": 2048, "num_hidden_layers": 2}
GREEDY = SamplingParams()
SCHEMA = {
    "type": "array",
    "minItems": 4,
    "maxItems": 4,
    "items": {
        "type": "object",
        "properties": {"is_available": {"type": "boolean"}, "colour": {"enum": ["red", "green", "blue"]}},
        "required": ["is_available", "colour"],
        "additionalProperties": False,
    },
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model, and others whose vocabularies are padded to other sizes."""
    found = {size: tmp_path_factory.mktemp("model") for size in (320, 256, 600)}
    for size, folder in found.items():
        models.write_checkpoint(folder, CONFIG | {"vocab_size": size})
    return found


class ByteTokenizer:
    eos_token_id, bos_token_id = 256, None
    special_token_ids = range(256, 320)
    tokens = [bytes([byte]) for byte in range(256)] + [b"<%d>" % token for token in special_token_ids]

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


class Pair:
    """A scheduler, one shard and a drafter. A trip seems to take 50 ms, nearly all of it on the links."""

    def __init__(self, runner, draft_runner=None):
        self.failures, self.draft_rows, self.continuations = [], 0, 0
        self.delayed_steps = 0
        self.draft_runner = draft_runner
        self._requests = BatchRunner(runner, timed=False)
        self._can_rewind = not runner.forward_pass.kv_storage.is_recurrent
        source, kind = self._requests.draft_source, DrafterKind.MTP
        if draft_runner:
            source = DraftModelSource(draft_runner, runner.model.vocab_size, self.failures.append)
            kind = DrafterKind.DRAFT_MODEL
            self._count_draft_rows()
        self._drafter = Drafter(lambda: None if self.failures else source, runner.model.vocab_size)
        self._now = 0
        self.scheduler = Scheduler(lambda: self._now)
        self.scheduler.timeout_seconds = 1e6
        terms = SpeculationTerms(kind, RECURRENT_DRAFT_TOKENS - 1)
        self.scheduler.restart(CAPACITY.cache_tokens, 1, runner.pages.slots, speculation=terms)

    def _count_draft_rows(self):
        forward = self.draft_runner.forward

        def counted(entries, ids, *arguments, **options):
            self.draft_rows += len(ids)
            return forward(entries, ids, *arguments, **options)

        self.draft_runner.forward = counted

    def answer(self, prompt, tokens, sampling=GREEDY, guide=None, speculation=True):
        sequence = Sequence(
            list(prompt), len(prompt) + tokens, sampling, frozenset({256} if guide else ()), guide=guide
        )
        sequence.can_rewind = self._can_rewind
        self.scheduler.speculation = speculation
        self.scheduler.waiting.append(sequence)
        answers = []
        while (frames := self.scheduler.schedule()) or answers:
            for frame in map(engine.through_link, frames):
                answers += self._run(frame)
            if answers:
                self._now, take, frame = answers.pop(0)
                take(engine.through_link(frame))
        return sequence.tokens[len(prompt) :]

    @property
    def acceptance(self):
        counts = self.scheduler.draft_counts
        return counts.accepted["model"] / counts.proposed["model"]

    def _run(self, frame):
        if not isinstance(frame, Step):
            self._requests.apply(frame)
            if isinstance(frame, Release):
                self._drafter.release(frame.request)
            return []
        self.continuations += frame.entries[0].drafts >= frame.entries[0].tokens
        result = self._drafter.add_drafts(frame, self._requests.run(frame))
        self.delayed_steps += engine.through_link(result).was_delayed
        drafts = tuple(replace(draft, token_seconds=1e-4) for draft in result.drafts)
        result = replace(result, drafts=drafts, busy_seconds=1e-3, drafting_seconds=0)
        ahead = [(self.scheduler.take_draft, replace(each, token_seconds=1e-4)) for each in self._drafter.draft_ahead()]
        return [(self._now + 0.05, *each) for each in [(self.scheduler.update_from_result, result), *ahead]]


@contextmanager
def pair(model, draft, draft_context=1024):
    with ExitStack() as stack:
        (runner,), _ = stack.enter_context(engine.pipeline(model, capacity=CAPACITY))
        (draft_runner,), _ = stack.enter_context(engine.pipeline(draft, capacity=draft_capacity(draft_context, 128)))
        yield Pair(runner, draft_runner)


def words(count):
    return random.Random(0).choices(range(320), k=count)


@pytest.mark.parametrize(
    "sampling",
    [GREEDY, SamplingParams(1, seed=1), SamplingParams(0.8, 0.9, seed=2), SamplingParams(1, seed=3, top_k=20)],
    ids=["greedy", "seeded", "top_p", "top_k"],
)
def test_drafts_share_the_model_s_noise_and_change_no_token(folders, sampling):
    with pair(folders[320], folders[320]) as served:
        assert served.answer(words(50), 150, sampling) == served.answer(words(50), 150, sampling, speculation=False)
        assert served.scheduler.draft_counts.accepted.total() > 120
        assert served.acceptance > 0.9
        assert served.draft_runner.pages.used_pages == 0


@pytest.mark.parametrize("size", [256, 600])
def test_a_draft_model_with_other_weights_and_another_size_of_vocabulary_changes_no_token(folders, size):
    sampling = SamplingParams(1, seed=1)
    with pair(folders[320], folders[size]) as served:
        assert served.answer(words(20), 60, sampling) == served.answer(words(20), 60, sampling, speculation=False)
        assert served.scheduler.draft_counts.proposed["model"]


def test_a_long_prompt_costs_the_draft_model_only_its_first_and_latest_tokens(folders):
    with pair(folders[320], folders[320]) as served:
        served.answer(words(1900), 12, SamplingParams(1, seed=1))
        assert served.scheduler.draft_counts.proposed["model"]
        assert 576 <= served.draft_rows < 576 + 150
        assert served.delayed_steps == 5  # one after each chunk of 128


def test_a_refused_entry_s_tokens_are_taken_in_so_that_the_next_one_follows_them():
    drafter, results = Drafter(lambda: None, 320), []
    for position, sampled in ((0, (MUST_WAIT,)), (2, (9,))):
        entry = BatchEntry(1, position, 2, len(sampled), GREEDY, draft_params=DraftParams(position, (5, 6)))
        results.append(drafter.add_drafts(Step((entry,), np.array([[5], [6]], np.int32)), StepResult((sampled,))))
    assert [result.tokens for result in results] == [((MUST_WAIT,),), ((9,),)]


def test_a_continuation_computes_no_mask_for_the_drafts_in_flight():
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(ByteTokenizer())), LLMatcher.grammar_from_json_schema(SCHEMA))
    tokens, mask = list(b'[{"is_available":t'), matcher.compute_bitmask()
    counted = mock.Mock(wraps=matcher.deep_copy())
    masks = Lookahead(mock.Mock(deep_copy=lambda: counted), mask).masks(tokens, first=len(tokens) - 2)
    assert masks == Lookahead(matcher, mask).masks(tokens)[-3:]
    assert counted.compute_bitmask.call_count == 3


def test_an_answer_that_outgrows_the_draft_model_s_context_is_drafted_to_its_end(folders):
    sampling = SamplingParams(1, seed=1)
    with pair(folders[320], folders[320], draft_context=128) as served:
        assert served.answer(words(60), 300, sampling) == served.answer(words(60), 300, sampling, speculation=False)
        assert served.scheduler.draft_counts.accepted["model"] > 150


def test_a_draft_model_that_fails_in_a_step_is_reported_and_the_answer_goes_on(folders):
    with pair(folders[320], folders[320]) as served:
        calls, forward = itertools.count(), served.draft_runner.forward

        def failing(*arguments, **options):
            if next(calls) == 10:
                raise ggml.EngineError("out of memory")
            return forward(*arguments, **options)

        served.draft_runner.forward = failing
        assert served.answer(words(20), 60) == served.answer(words(20), 60, speculation=False)
        assert list(map(str, served.failures)) == ["out of memory"]


def test_mtp_and_ngram_drafts_in_flight_change_no_token_of_a_recurrent_model_or_of_its_next_turn(tmp_path):
    def guide(prompt):  # with few tokens to choose from, n-gram drafts are often right
        return Guide(LogitsParams(len(prompt), bias=((5, 20), (6, 17))), len(prompt))

    capacity = replace(CAPACITY, slots=2, draft_tokens=RECURRENT_DRAFT_TOKENS, mtp=True)
    sampling, turns = SamplingParams(1, seed=1), []
    with engine.pipeline(mtp_models.save("qwen3.5", tmp_path).folder, capacity=capacity) as ((runner,), _):
        served = Pair(runner)
        for speculation in (False, True):
            served.scheduler.prefix_reuse = speculation
            text = list(range(3, 63))
            for _ in range(2):
                text += served.answer(text, 80, sampling, guide(text), speculation)
                text += [7, 8, 9]
            turns.append(text)
    counts = served.scheduler.draft_counts
    assert turns[0] == turns[1]
    assert served.scheduler.prefix_cache_tokens >= 60 + 79
    assert counts.proposed["model"] > 0
    assert 20 < counts.accepted.total() < counts.proposed.total()
    assert served.continuations


def test_drafts_under_a_schema_and_penalties_change_no_token_and_no_logprob(folders):
    def guide():
        matcher = LLMatcher(LLTokenizer(TokenizerWrapper(ByteTokenizer())), LLMatcher.grammar_from_json_schema(SCHEMA))
        params = LogitsParams(20, penalties=Penalties(0.2, 0.1), top_logprobs=0)
        return Guide(params, 20, matcher, matcher.compute_bitmask())

    sampling, drafting, plain = SamplingParams(1, seed=1), guide(), guide()
    with pair(folders[320], folders[320]) as served:
        found = served.answer(words(20), 300, sampling, drafting)
        assert found == served.answer(words(20), 300, sampling, plain, speculation=False)
        assert served.scheduler.draft_counts.accepted["grammar"] > 20
        assert served.scheduler.draft_counts.accepted.total() > len(found) / 2
        assert served.continuations
    assert len(json.loads(bytes(found[:-1]))) == 4
    assert [each.logprob for each in drafting.logprobs] == pytest.approx(
        [each.logprob for each in plain.logprobs], 1e-3
    )
