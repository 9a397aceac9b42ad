"""A bug in a background task or a thread is logged at once, and leaves no request hanging."""

import asyncio
import logging
import threading
from types import SimpleNamespace

import pytest

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import Assignment
from shardwright.protocol.frames import Ping, Step, StepResult
from shardwright.protocol.kv_pages import Copied, Locate, Located
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway import gateway as gateway_module
from shardwright_gateway.api.admission import CLIENT_GONE, cancel_on_disconnect
from shardwright_gateway.engine import dialer as dialer_module
from shardwright_gateway.engine import replica as replica_module
from shardwright_gateway.engine.replica import Replica
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.errors import ApiError
from shardwright_gateway.gateway import Gateway
from shardwright_gateway.tasks import run_in_thread, start_task
from shardwright_operator.planner.planner import make_plan
from tests.support import tiny
from tests.support.manifests import node
from tests.support.planning import profile, request

PROMPT = "what a user wrote"


def bug(*_):
    raise KeyError(PROMPT)


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


async def until(condition):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.005)
    pytest.fail("it did not happen in 30 s")


class EchoSession:
    """A stand-in for a pipeline of workers, whose every token is 7."""

    def __init__(self, plan):
        self.plan = plan
        self.is_older = False
        self.last_heard = float("inf")
        self._results = asyncio.Queue()

    @classmethod
    async def open(cls, caller, assignment, plan):
        return cls(plan)

    def send(self, *frames):
        for frame in frames:
            if isinstance(frame, Step):
                self._results.put_nowait(StepResult(tuple((7,) * entry.wanted for entry in frame.entries)))
            elif isinstance(frame, Ping):
                self._results.put_nowait(frame)

    async def ask_all(self, question, seconds):
        return [Located(()) if isinstance(question, Locate) else Copied((0,) * len(question.names))]

    async def receive(self):
        return await self._results.get()

    async def wait_closed(self):
        await asyncio.Future()

    def close(self):
        pass


@pytest.fixture
def assignment(tmp_path, monkeypatch):
    monkeypatch.setattr(replica_module, "Session", EchoSession)
    monkeypatch.setattr(replica_module, "_RESTART_SECONDS", 0.01)
    monkeypatch.setattr(dialer_module, "_REDIAL_AFTER_BUG_SECONDS", 0.01)
    monkeypatch.setattr(replica_module, "_WATCHDOG_SECONDS", 0.01)
    model = ModelRef(source=f"file://{tiny.write(tmp_path)}")
    plan = make_plan(request(profile([1000]), [node("a")]))
    return Assignment(name="test", model=model, plans=[plan.model_copy(update={"model": model, "epoch": 1})])


async def serving_gateway(assignment):
    gateway = Gateway(None, lambda _: 0)
    gateway.assign(assignment)
    await until(gateway.serving_plans)
    return gateway


async def ask(gateway):
    """Returns what ends a new sequence, which is None if it finishes."""
    ended = asyncio.Future()

    def emit(event):
        if not isinstance(event, int):
            ended.set_result(event)

    gateway.replicas[0].submit([Sequence([1, 2], 5, SamplingParams(), frozenset(), emit)])
    return await asyncio.wait_for(ended, 30)


def test_a_task_s_failure_is_logged_while_the_task_is_still_held(caplog):
    async def fail():
        bug()

    async def run():
        failed = asyncio.Event()
        held = start_task(fail(), "the watchdog", failed.set)
        await failed.wait()
        (record,) = caplog.records
        # The error's text is in the traceback only, from which the log's formatter leaves it out.
        assert (record.getMessage(), record.exc_info[1]) == ("the watchdog failed", held.exception())

    asyncio.run(run())


def test_a_task_that_ends_or_is_cancelled_has_not_failed(caplog):
    async def run():
        ending, cancelled = (start_task(asyncio.sleep(seconds), "sleep", bug) for seconds in (0, 60))
        await ending
        cancelled.cancel()
        await asyncio.wait([cancelled])

    asyncio.run(run())
    assert errors(caplog) == []


@pytest.mark.parametrize(("error", "logged"), [(KeyError(), ["parsing failed"]), (ApiError(400, "refused"), [])])
def test_a_thread_s_bug_is_logged_though_its_caller_has_gone(caplog, error, logged):
    def work():
        may_go_on.wait(30)
        raise error

    async def run():
        ended = asyncio.Event()
        caller = asyncio.create_task(run_in_thread(work, "parsing", on_done=ended.set))
        await asyncio.sleep(0)
        caller.cancel()
        await asyncio.wait([caller])
        assert not ended.is_set()
        may_go_on.set()
        await ended.wait()

    may_go_on = threading.Event()
    asyncio.run(run())
    assert [message for message in errors(caplog) if "shielded" not in message] == logged


def test_a_bug_in_the_clean_up_after_a_hang_up_is_logged(caplog):
    async def work():
        try:
            await asyncio.Future()
        finally:
            bug()

    async def run():
        response = await cancel_on_disconnect(SimpleNamespace(receive=lambda: asyncio.sleep(0)), work())
        assert response.status_code == CLIENT_GONE
        await until(lambda: errors(caplog))

    asyncio.run(run())
    assert errors(caplog) == ["a request's task failed"]


@pytest.mark.parametrize(
    ("broken", "task"), [((Scheduler, "update_from_result"), "engine loop"), ((Replica, "_check_liveness"), "watchdog")]
)
def test_a_bug_in_a_replica_s_task_fails_its_requests_and_the_replica_comes_back(assignment, caplog, broken, task):
    async def run():
        gateway = await serving_gateway(assignment)
        may_reconnect = asyncio.Event()

        async def open_when_allowed(caller, assignment, plan):
            await may_reconnect.wait()
            return EchoSession(plan)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(EchoSession, "open", open_when_allowed)
            patch.setattr(*broken, bug)
            if task == "watchdog":  # no result comes, so the request depends on the watchdog
                patch.setattr(EchoSession, "send", lambda *_: None)
            error = await ask(gateway)
            assert (error.status, gateway.request_counts()) == (500, (0, 0))
            assert gateway.serving_plans() == []  # which makes /health a 503
            assert "its log has the cause" in gateway.why_not_serving()
            assert errors(caplog) == [f"the {task} of replica 0 failed"]
        may_reconnect.set()
        assert await ask(gateway) is None
        assert gateway.serving_plans()

    asyncio.run(run())


def test_a_bug_in_connecting_to_a_new_plan_leaves_the_old_one_serving_and_is_tried_again(assignment, caplog):
    async def run():
        gateway = await serving_gateway(assignment)
        (old,) = assignment.plans
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(EchoSession, "open", bug)
            gateway.assign(assignment.model_copy(update={"plans": [old, old.model_copy(update={"epoch": 2})]}))
            await until(lambda: "connecting to epoch 2 failed" in errors(caplog))
            assert await ask(gateway) is None
        await until(lambda: gateway.report().serving == 2)

    asyncio.run(run())


def test_a_panic_while_the_model_is_read_is_reported_to_the_operator(assignment, monkeypatch, caplog):
    class Panic(BaseException):
        """What a library written in Rust raises."""

    def panic(*_):
        raise Panic

    async def run():
        gateway = Gateway(None, lambda _: 0)
        gateway.assign(assignment)
        await until(lambda: gateway.report().problem)
        assert "failed while it read the model" in gateway.why_not_serving()

    monkeypatch.setattr(gateway_module, "load_model", panic)
    asyncio.run(run())
    assert errors(caplog) == ["reading the model failed"]
