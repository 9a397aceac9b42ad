"""Three real workers as one tensor-parallel group, over TLS, with this test as their gateways."""

import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.api.plan import ModelRef, Pipeline, ReplicaPlan
from shardwright.api.spec import Timeouts
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address, Assignment
from shardwright.protocol.frames import (
    BatchEntry,
    Hello,
    LinkError,
    LinkRole,
    PlacedEntry,
    RankStep,
    Release,
    SharePrefix,
    Step,
)
from shardwright.protocol.sampling_params import LogitsParams, SamplingParams
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts, slices_by_speed
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.serving import groups
from shardwright_worker.serving.sessions import Sessions
from shardwright_worker.serving.shard_manager import ShardManager
from shardwright_worker.tensor_parallel import all_reduce
from shardwright_worker.transport.link import Link
from tests.support import engine
from tests.support.accuracy import assert_rounding_near
from tests.support.clients import eventually
from tests.support.frames import STEP, credentials_in, damaged, encoded
from tests.support.groups import linked, shards_of
from tests.support.models import TINY, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
CONFIG = TINY | {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 2}
CACHE = 1024
PROMPTS = np.random.default_rng(0).integers(0, 256, (4, 100)).tolist()


@dataclass
class Gateway:
    steps: Link
    results: Link

    def ask(self, request, ids, position=0):
        self.steps.send(Step((BatchEntry(request, position, len(ids), 1),), np.array(ids, np.int32)[:, None]))
        return self.results.receive().tokens[0][0]

    def answer(self, request, prompt, tokens=6, known=0):
        found = [self.ask(request, prompt[known:], known)]
        while len(found) < tokens:
            found.append(self.ask(request, found[-1:], len(prompt) + len(found) - 1))
        return found

    def close(self):
        self.steps.close()
        self.results.close()


class Workers:
    def __init__(self, folder):
        self.folder, self.credentials = write_checkpoint(folder, CONFIG), credentials_in(folder / "tls")
        self.slices = slices_by_speed(ShareCounts.of(engine.describe(folder)), (1, 1, 1))
        self.managers, self.addresses, self.epoch = {}, {}, 0
        for name in ("r0", "r1", "r2"):
            manager, listener = ShardManager(name, Threads(lambda: 64)), socket.create_server(("127.0.0.1", 0))
            self.managers[name], self.addresses[name] = (
                manager,
                Address(host="127.0.0.1", port=listener.getsockname()[1]),
            )
            threading.Thread(
                target=Sessions("uid", manager, self.credentials).run, args=(listener,), daemon=True
            ).start()
            threading.Thread(target=manager.run, daemon=True).start()

    def assign(self, *orders, request_seconds=30, **shards):
        """A new plan for each order of the workers."""
        model, self.plans = ModelRef(source=f"file://{self.folder}"), []
        for order in orders:
            pairs = zip(shards_of(self.slices, range(2), **shards), order, strict=True)
            pipeline = Pipeline(shards=[shard.model_copy(update={"worker": f"r{name}"}) for shard, name in pairs])
            self.epoch += 1
            capacity = {"max_seq_len": 512, "cache_tokens": CACHE}
            self.plans.append(ReplicaPlan(epoch=self.epoch, model=model, pipelines=[pipeline], **capacity))
        more = {"addresses": self.addresses, "timeouts": Timeouts(requestSeconds=request_seconds)}
        for manager in self.managers.values():
            manager.assign(Assignment(name="test", model=model, plans=self.plans, **more))
        eventually(lambda: all(h.runner(p.epoch) for h in self.managers.values() for p in self.plans), every=0.01)

    def dial(self, worker, plan, role, **more):
        hello = Hello(role=role, to=f"uid/{worker}", **more)
        link = Link.dial(self.addresses[worker], hello, plan.epoch, 10, self.credentials)
        link.set_timeout(60)
        return link

    def gateway(self, index=0):
        plan, session = self.plans[index], uuid.uuid4().hex
        results, steps = (
            self.dial(plan.shards[0].worker, plan, r, session=session) for r in (LinkRole.RESULTS, LinkRole.STEPS)
        )
        return Gateway(steps, results)

    def pages(self):
        return sum(manager.report().cache_pages for manager in self.managers.values())


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    workers = Workers(tmp_path_factory.mktemp("group"))
    yield workers
    workers.assign()


@pytest.fixture
def workers(started):
    started.assign("012")
    return started


@pytest.fixture(scope="module")
def answers(started):
    """The unsplit model's answers to PROMPTS."""
    with engine.pipeline(started.folder) as (runners, _):
        texts = [list(prompt) for prompt in PROMPTS]
        for text in texts * 6:
            (logits,) = engine.steps(runners, text, decoded=0)
            text.append(int(logits[-1].argmax()))
    return [text[-6:] for text in texts]


def test_gateways_share_a_group_and_those_that_die_leave_nothing_and_break_nothing(workers, answers):
    def steady(number):
        with closing(workers.gateway()) as gateway:
            for request in range(0, 8, 2):  # every gateway uses the same numbers
                assert gateway.answer(request, PROMPTS[number]) == answers[number]
                gateway.steps.send(SharePrefix(request + 1, request, 1))
                gateway.steps.send(Release(request))
                assert gateway.answer(request + 1, PROMPTS[number], known=64) == answers[number]
                gateway.steps.send(Release(request + 1, keep=request == 0))

    def dying():
        for wrong in range(8):
            with closing(workers.gateway()) as gateway:
                gateway.ask(0, PROMPTS[0])
                gateway.steps.send(engine.step_of(np.full((100, 1), 256 * (wrong % 2), np.int32), request=1))

    with ThreadPoolExecutor(4) as pool:
        for future in [*(pool.submit(steady, number) for number in range(3)), pool.submit(dying)]:
            future.result()
    eventually(lambda: workers.pages() == 0, every=0.01)


def test_a_request_goes_back_over_the_end_of_a_page_as_after_a_rejected_draft_token(workers, answers):
    with closing(workers.gateway()) as gateway:
        gateway.ask(0, PROMPTS[0][:62] + [0] * 4)
        gateway.ask(0, PROMPTS[0][62:63], 62)
        assert gateway.answer(0, PROMPTS[0], known=63) == answers[0]


def test_a_group_with_lossy_links_answers_as_the_unsplit_model(workers, answers):
    workers.assign("012", links=["Int8"] * 3)
    with closing(workers.gateway()) as gateway:
        assert [gateway.ask(n, prompt) for n, prompt in enumerate(PROMPTS)] == [answer[0] for answer in answers]


def test_sampling_and_logprobs_see_every_rank_s_logits(workers):
    scored = LogitsParams(20, 0, (1,) * 20, top_logprobs=20).pack()
    with engine.pipeline(workers.folder) as ((runner,), _), closing(workers.gateway()) as gateway:
        for part in (
            BatchEntry(1, 0, 20, 20, SamplingParams(3, seed=4)),
            BatchEntry(2, 0, 20, 1, logits_params=scored),
        ):
            step = Step((part,), np.ones((20, 1), np.int32))
            gateway.steps.send(step)
            found, expected = gateway.results.receive(), BatchRunner(runner).run(step)
            assert found.tokens == expected.tokens
    difference = np.subtract(found.logprobs[0][0].top_logprobs, expected.logprobs[0][0].top_logprobs)
    assert_rounding_near("largest difference of logprobs", np.abs(difference).max(), 6.7e-6, at_most=0.01)


def test_pages_that_rank_0_moves_or_takes_back_do_so_on_every_rank(workers, answers):
    keeping, other = workers.gateway(), workers.gateway()
    for request in range(CACHE // 128):
        keeping.ask(request, PROMPTS[request % 4])
        keeping.steps.send(Release(request, keep=True))
    assert other.answer(0, PROMPTS[0]) == answers[0]
    keeping.steps.send(SharePrefix(20, 0, 1))
    assert keeping.ask(20, PROMPTS[0][64:], 64) == frames.NO_ROOM
    for request in (7, 1, 6):
        keeping.steps.send(SharePrefix(30, request, 1))
        keeping.steps.send(Release(request))
        assert keeping.answer(30, PROMPTS[request % 4], known=64) == answers[request % 4]
        keeping.steps.send(Release(30))


def test_two_epochs_with_different_leaders_run_at_once(workers, answers):
    workers.assign("012", "210")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: workers.gateway(n % 2).answer(0, PROMPTS[n]), range(4))) == answers


def test_ranks_that_wait_for_a_frozen_one_are_not_busy_leave_the_device_free_and_give_up(workers, answers, monkeypatch):
    monkeypatch.setattr(groups, "GRACE_SECONDS", 0)
    workers.assign("012", "102", request_seconds=2)
    frozen, thaw = threading.Event(), threading.Event()
    runner, gateway = workers.managers["r2"].runner(workers.plans[0].epoch), workers.gateway()
    adding = runner._all_reduce_at_pauses

    def freezing(*arguments):
        add_up = adding(*arguments)
        return lambda tensor: (runner.wait_for_ranks(lambda: (frozen.set(), thaw.wait())), add_up(tensor))

    runner._all_reduce_at_pauses = freezing  # in the middle of a graph; all three share this process's device
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(gateway.ask, 0, PROMPTS[0])
        assert frozen.wait(30)
        eventually(lambda: not any(manager.report().step_seconds for manager in workers.managers.values()), every=0.01)
        assert workers.gateway(1).ask(0, PROMPTS[1]) == answers[1][0]
        with pytest.raises((LinkError, OSError)):
            stuck.result(30)
    del runner._all_reduce_at_pauses
    thaw.set()
    assert workers.gateway().answer(0, PROMPTS[0]) == answers[0]


def test_the_end_of_one_rank_s_epoch_ends_every_session_at_once(workers):
    gateways = [workers.gateway(), workers.gateway()]
    gateways[0].ask(0, PROMPTS[0])
    manager = workers.managers["r2"]
    manager.assign(manager.assignment.model_copy(update={"plans": []}))
    for gateway in gateways:
        with pytest.raises(ConnectionError):
            gateway.results.receive()
    with pytest.raises(LinkError, match=f"r2: epoch {workers.epoch} is not loaded"):
        workers.gateway()
    eventually(lambda: workers.pages() == 0, every=0.01)


def test_a_worker_survives_damaged_frames_and_another_session_goes_on(workers, answers):
    bystander, step = workers.gateway(), wire.encode(STEP, workers.epoch)
    first = bystander.ask(1, PROMPTS[0])

    @settings(derandomize=True, max_examples=60, deadline=None, database=None)
    @given(damaged(st.just(step) | encoded(workers.epoch)))
    def survives(data):
        with closing(workers.gateway()) as gateway, suppress(OSError, LinkError):
            gateway.steps.offer(memoryview(data + wire.encode(frames.Ping(), workers.epoch)))
            gateway.results.set_timeout(0.2)  # a length that is too large leaves it waiting
            while gateway.results.receive() != frames.Ping():
                pass

    survives()
    assert [first, bystander.ask(1, [first], len(PROMPTS[0]))] == answers[0][:2]
    eventually(lambda: workers.pages() == 2, every=0.01)


RANK_STEP = RankStep(np.ones((2, 1), np.int32), (PlacedEntry(64, 2, 0, (0, 1)),), ((1, 2),))


def test_a_rank_survives_steps_that_are_wrong_or_damaged(workers, answers):
    (plan,), sound = workers.plans, wire.encode(RANK_STEP, workers.epoch)

    @contextmanager
    def as_rank_0():
        session = uuid.uuid4().hex
        with (
            closing(workers.dial("r2", plan, LinkRole.PEER, session=session, rank=1)),
            closing(workers.dial("r2", plan, LinkRole.PEER, session=session)) as link,
        ):
            yield link

    beyond = CACHE // frames.PAGE_TOKENS
    for wrong in [
        replace(RANK_STEP, entries=(PlacedEntry(64, 2, 0, (0, beyond)),)),
        replace(RANK_STEP, entries=(PlacedEntry(64, 2, 1, (0, 1)),)),
        replace(RANK_STEP, swaps=((0, beyond),)),
        replace(RANK_STEP, data=RANK_STEP.data * 256),
        RankStep(np.ones((17, 96), np.float32)),
        RankStep(np.ones((1, 95), np.float32)),
    ]:
        with as_rank_0() as link:
            link.send(wrong)
            with pytest.raises(ConnectionError):
                link.receive()
    with as_rank_0() as link:
        link.send(RANK_STEP)
        assert isinstance(link.receive(), frames.PartialSum)

    @settings(derandomize=True, max_examples=20, deadline=None, database=None)
    @given(damaged(st.just(sound)))
    def survives(data):
        with as_rank_0() as link, suppress(OSError, LinkError):
            link.offer(memoryview(data))
            link.set_timeout(0.02)
            link.receive()

    survives()
    with pytest.raises(LinkError, match="only rank 0"):
        workers.dial("r1", plan, LinkRole.STEPS)
    assert workers.gateway().answer(0, PROMPTS[0]) == answers[0]


def test_all_ranks_hold_the_same_bits_whatever_their_links_and_however_large_the_sum(started):
    parts = np.random.default_rng(0).normal(size=(3, 128, 16384)).astype(np.float32)  # 8 MiB each
    everyone = linked(shards_of(started.slices, links=["Int8", "Full", "Int4"]))
    with ThreadPoolExecutor(3) as pool:
        totals = list(pool.map(all_reduce.all_reduce, everyone, parts))
    assert all(np.array_equal(total, totals[0]) for total in totals)
    assert 0.01 < np.abs(totals[0] - parts.sum(axis=0)).max() < 0.3
    for communicator in everyone:
        communicator.close()
