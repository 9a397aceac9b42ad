"""The scheduler against shards that only take time, on a simulated clock."""

from collections import deque
from itertools import pairwise

import pytest

from shardwright.protocol.frames import NO_ROOM, Step, StepResult
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence

TIMEOUT = 30


def gpu(tokens, position):
    return 0.005 + tokens / 12_000


def cpu(tokens_per_second):
    return lambda tokens, position: (1 + tokens) / tokens_per_second


class TimedPipeline:
    """A scheduler and its shards. Each maps a step's tokens and position to seconds, and runs one step at a time."""

    def __init__(self, *shards, step_tokens=1024):
        self.shards = list(shards)
        self.step_tokens = step_tokens
        self.now = 0.0
        self.asked = 0
        self.scheduler = Scheduler(lambda: self.now)
        self.scheduler.max_concurrency, self.scheduler.timeout_seconds = 64, TIMEOUT
        self.restart()

    def restart(self):
        self.scheduler.restart(2**18, len(self.shards), None, self.step_tokens)
        self.sizes, self.longest = [], 0
        self._free, self._results = [self.now] * len(self.shards), deque()

    def ask(self, prompt, more=1):
        """Returns the times of its tokens, as they come. `prompt` is its tokens, or how many."""
        self.asked += 1
        tokens = prompt if isinstance(prompt, list) else [self.asked] * prompt
        times = []
        sequence = Sequence(tokens, len(tokens) + more, SamplingParams(), frozenset())
        sequence.emit = lambda token: token is None or times.append(self.now)
        self.scheduler.waiting.append(sequence)
        return times

    def advance(self):
        for step in self.scheduler.schedule():
            if isinstance(step, Step):
                self._send(step)
        self.now, step = self._results.popleft()
        self.scheduler.update_from_result(StepResult(tuple((7,) * entry.wanted for entry in step.entries)))

    def first_token(self, prompt):
        """Returns the time to the first token, in seconds."""
        began, times = self.now, self.ask(prompt)
        while not times:
            self.advance()
        return times[0] - began

    def _send(self, step):
        at = self.now
        for index, shard in enumerate(self.shards):
            seconds = shard(len(step.data), max(entry.position for entry in step.entries))
            at = self._free[index] = max(at, self._free[index]) + seconds
            self.longest = max(self.longest, seconds)
        self.sizes.append(len(step.data))
        self._results.append((at, step))


@pytest.mark.parametrize("speed", [1, 3.9, 12])
@pytest.mark.parametrize("others", [[], [gpu], [gpu, cpu(3)]])
def test_no_step_on_a_slow_shard_comes_near_the_timeout(speed, others):
    pipeline = TimedPipeline(cpu(speed), *others)
    for prompt in (1000, 3, 1000):
        pipeline.first_token(prompt)
    assert pipeline.longest <= TIMEOUT / 3
    assert len(pipeline.sizes) < 2003 / 3
    assert all(size.bit_count() == 1 for size in pipeline.sizes[:10])


def test_a_short_timeout_shortens_even_the_first_step():
    pipeline = TimedPipeline(cpu(3))
    pipeline.scheduler.timeout_seconds = 2
    pipeline.first_token(100)
    assert pipeline.longest < 1


def test_a_gpu_has_full_steps_after_one_small_one_and_again_after_a_failover():
    pipeline = TimedPipeline(gpu)
    for _ in range(2):
        assert pipeline.first_token(4096) < 1.02 * 4 * gpu(1024, 0)
        assert pipeline.sizes == [8, 1024, 1024, 1024, 1016]
        pipeline.restart()


def test_decode_and_short_prompts_do_not_shrink_the_next_prompt_s_steps():
    pipeline = TimedPipeline(lambda tokens, position: 0.05 + tokens / 1000)
    pipeline.first_token(4096)
    pipeline.ask(2, more=50)
    while pipeline.scheduler.load:
        pipeline.advance()
    pipeline.first_token(4096)
    assert pipeline.sizes[-5:] == [1, 1024, 1024, 1024, 1024]


@pytest.mark.parametrize("stalled", [0, 3])
def test_one_stall_leaves_only_a_few_steps_small(stalled):
    def stalling(tokens, position):
        return 25 if len(pipeline.sizes) == stalled else gpu(tokens, position)

    pipeline = TimedPipeline(stalling, gpu)
    pipeline.first_token(30_000)
    assert len(pipeline.sizes) <= 30 + 8
    assert pipeline.sizes[-15:-1] == [1024] * 14


def test_steps_grow_again_after_a_long_cached_prefix_on_a_device_that_it_hardly_slows():
    pipeline = TimedPipeline(lambda tokens, position: 0.04 + tokens / 400)
    pipeline.scheduler.prefix_reuse = True
    pipeline.first_token([1] * 90_000)
    pipeline.first_token(600)
    pipeline.ask(2, more=1000)
    pipeline.advance()
    before = len(pipeline.sizes)
    pipeline.first_token([1] * 90_000 + [2] * 8000)
    assert len(pipeline.sizes) - before < 8000 / 512 + 6


def test_steps_shrink_as_the_context_grows_and_at_once_after_a_cached_prefix():
    pipeline = TimedPipeline(lambda tokens, position: tokens * (1 + position / 5000) / 200)
    pipeline.scheduler.prefix_reuse = True
    pipeline.first_token([1] * 100_000)
    assert (pipeline.sizes[1], pipeline.sizes[-2]) == (1024, 32)
    pipeline.first_token([2] * 3000)
    assert max(pipeline.sizes[-3:]) == 1024
    pipeline.first_token([1] * 103_000)
    assert pipeline.longest <= 1.2 * TIMEOUT / 3


def test_a_step_that_was_refused_says_nothing_of_speed():
    pipeline = TimedPipeline(cpu(2))
    times = pipeline.ask(500)
    pipeline.scheduler.schedule()
    pipeline.scheduler.update_from_result(StepResult(((NO_ROOM,),)))
    pipeline.scheduler.is_cache_full = False
    while not times:
        pipeline.advance()
    assert pipeline.longest <= TIMEOUT / 3


@pytest.mark.parametrize("shards", [[cpu(10)], [cpu(40)] * 3, [gpu, cpu(300), gpu], [gpu] * 2])
def test_decode_gets_a_token_every_two_seconds_or_so_beside_a_long_prefill(shards):
    pipeline = TimedPipeline(*shards)
    answers = [pipeline.ask(20, more=10_000) for _ in range(2)]
    while not all(answers):
        pipeline.advance()
    pipeline.first_token(4000)
    assert max(later - earlier for times in answers for earlier, later in pairwise(times)) < 2.5
    assert max(pipeline.sizes) <= 512 + 2
    assert shards[-1] is not gpu or max(pipeline.sizes) >= 128


def test_many_decoding_sequences_share_a_slow_shard():
    pipeline = TimedPipeline(cpu(1))
    answers = [pipeline.ask(2, more=20) for _ in range(40)]
    while pipeline.scheduler.load:
        pipeline.advance()
    assert [len(times) for times in answers] == [20] * 40
    assert pipeline.longest < TIMEOUT / 2


@pytest.mark.parametrize(
    ("shards", "prompt", "sizes"),
    [(1, 1000, [1000]), (2, 1000, [256, 256, 256, 232]), (2, 4096, [1024] * 4), (3, 2048, [512] * 4), (3, 200, [200])],
)
def test_a_prompt_is_cut_so_that_shards_overlap(shards, prompt, sizes):
    pipeline = TimedPipeline(*[gpu] * shards)
    pipeline.first_token(8)
    pipeline.first_token(prompt)
    assert pipeline.sizes[1:] == sizes
