"""The life of a request to generate, in any dialect: wait for a model, process the input, run it, and reply."""

import hashlib
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from shardwright.api.plan import ReplicaPlan
from shardwright_gateway.api import keep_alive
from shardwright_gateway.api.admission import AdmissionTicket, cancel_on_disconnect
from shardwright_gateway.api.auth import KEY_HEADERS
from shardwright_gateway.api.request_log import LATE_STATUS
from shardwright_gateway.dialects.base import DialectReply
from shardwright_gateway.errors import ApiError, internal_error
from shardwright_gateway.gateway import Gateway, ServingModel
from shardwright_gateway.model import Model
from shardwright_gateway.processing.deltas import ChoiceDelta
from shardwright_gateway.processing.generation import Generation
from shardwright_gateway.processing.input import prepare
from shardwright_gateway.processing.journal import Journal
from shardwright_gateway.processing.output import Choice
from shardwright_gateway.processing.request import GenerationRequest
from shardwright_gateway.tasks import run_in_thread, start_task

log = logging.getLogger(__name__)
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
WHOLE_HEADERS = {"Content-Type": "application/json"}
UNBUFFERED = {"X-Accel-Buffering": "no"}  # or nginx would hold back all that keeps the connection alive


class WorkingResponse(Response, ABC):
    """A response that does all its work while it is being sent, and keeps its connection alive meanwhile.

    Until its first byte, an error is raised and so gets its HTTP status. After that, it goes into the body.
    """

    def __init__(self, gateway: Gateway, http: Request) -> None:
        super().__init__()
        self._gateway = gateway
        self._http = http

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._writer = self._make_writer(send)
        hung_up = await cancel_on_disconnect(self._http, self._answer_or_fail())
        if hung_up and not self._writer.has_started:
            await hung_up(scope, receive, send)

    async def _answer_or_fail(self) -> None:
        try:
            await self._answer()
        except Exception as error:
            if not self._writer.has_started:
                raise
            if not isinstance(error, ApiError):
                log.exception("the request failed")
            failure = error if isinstance(error, ApiError) else internal_error()
            self._http.scope[LATE_STATUS] = failure.status
            await self._fail_late(failure)

    @abstractmethod
    async def _answer(self) -> None: ...

    @abstractmethod
    def _make_headers(self) -> dict[str, str]: ...

    def _make_writer(self, send: Send) -> keep_alive.ResponseWriter:
        return keep_alive.ResponseWriter(send, self._make_headers)

    @contextmanager
    def _kept_alive(self, first_wait: float) -> Iterator[None]:
        task = start_task(self._writer.keep_alive(self._filler, first_wait), "keeping a response alive", lambda: None)
        try:
            yield
        finally:
            task.cancel()

    def _filler(self) -> bytes:
        """JSON may begin with white space. A request for which nothing is being done keeps its status, for the 503."""
        return b"\n" if self._writer.has_started or self._gateway.is_making_progress() else b""

    async def _fail_late(self, error: ApiError) -> None:
        """Leaves the body unfinished, which closes the connection.

        Clients send such a request again, whereas they would take a whole 200 for an answer.
        """
        body = error.json_for(self._http.scope["path"], self._http.scope["headers"])
        await self._writer.write(f"{json.dumps(body)}\n".encode())


class GenerationResponse(WorkingResponse):
    """The response to a request that a dialect has translated."""

    def __init__(self, gateway: Gateway, http: Request, request: GenerationRequest, reply: DialectReply) -> None:
        super().__init__(gateway, http)
        self._request = request
        self._reply = reply
        self._arrived_at = time.monotonic()
        self._generation: Generation | None = None
        self._first_plan: ReplicaPlan | None = None
        self._has_tokens = False
        self._journal: Journal | None = None
        self._is_replaying = False
        ticket = AdmissionTicket.of(http)
        if ticket.relay_terms:
            self._request = replace(request, identity=ticket.relay_terms.identity)
            self._journal = Journal(ticket.journal)
            self._is_replaying = self._journal.has_earlier_tokens
        reply.identity = self._request.identity

    def _make_writer(self, send: Send) -> keep_alive.ResponseWriter:
        if self._journal is None:
            return super()._make_writer(send)
        if self._journal.has_begun and self._request.stream:
            self._reply.keep_alive()  # this uses up the opening events, which the client has
        return keep_alive.RelayWriter(send, self._make_headers, self._journal)

    async def _answer(self) -> None:
        self._name_model()
        with self._kept_alive(keep_alive.SILENCE_SECONDS if self._request.stream else keep_alive.WHOLE_SILENCE_SECONDS):
            generation, replayed = await self._start_generation()
            with closing(generation):
                # The end of the response is all of it, unless it is a stream.
                ending = await (self._stream if self._request.stream else self._collect)(generation, replayed)
        self._reply.finish()
        await self._writer.write(ending, is_last=True)

    async def _collect(self, generation: Generation, deltas: list[ChoiceDelta]) -> bytes:
        self._is_replaying = False
        async for new_deltas in generation.deltas():
            deltas += new_deltas
            if isinstance(self._writer, keep_alive.RelayWriter):
                await self._writer.write_journal_if_due()
        self._has_tokens = True
        return await run_in_thread(partial(self._reply.body, deltas), "writing a reply")

    async def _stream(self, generation: Generation, replayed: list[ChoiceDelta]) -> bytes:
        if replayed:
            await run_in_thread(partial(self._skip_events, replayed), "resuming a reply")
        self._is_replaying = False
        async for deltas in generation.deltas():
            self._has_tokens = True
            if events := "".join([self._reply.delta_events(delta) for delta in deltas]):
                await self._writer.write(events.encode())
        return self._reply.end_events().encode()

    def _skip_events(self, replayed: list[ChoiceDelta]) -> None:
        """Brings the reply to where the client is, and lets go of the deltas."""
        for delta in replayed:
            self._reply.delta_events(delta)
        replayed.clear()

    async def _start_generation(self) -> tuple[Generation, list[ChoiceDelta]]:
        """Returns it with the deltas of the tokens that earlier gateways generated."""
        request = self._request
        scope = cache_scope(self._http, request.cache_salt)
        while True:
            model, balancer, self._first_plan = await self._wait_for_model()
            process_input = partial(self._prepare, model, self._first_plan.max_seq_len, scope)
            choices, replayed = await AdmissionTicket.of(self._http).run_in_thread(process_input, request.needs_grammar)
            if not balancer.is_closed:  # or else the model was replaced meanwhile
                break
        self._generation = Generation(
            balancer, choices, request.n, self._gateway.meter, self._arrived_at, self._journal
        )
        self._name_model()
        self._reply.attach(self._generation, model.token_bytes)
        return self._generation, replayed

    async def _wait_for_model(self) -> ServingModel:
        serving = await self._gateway.wait_for_model()
        journal = self._journal
        if journal and journal.has_earlier_tokens and not journal.is_of(serving.model):
            return self._gateway.serving_model(journal.is_of) or serving  # two serve during an update
        return serving

    def _prepare(self, model: Model, context: int, scope: bytes) -> tuple[list[Choice], list[ChoiceDelta]]:
        choices = prepare(model, self._request, context, scope)
        return choices, self._journal.replay(model, choices) if self._journal else []

    def _name_model(self) -> None:
        if self._gateway.assignment:
            self._reply.model_name = self._gateway.assignment.name

    def _filler(self) -> bytes:
        if self._is_replaying:  # the reply does not know the output so far, and the router keeps the client alive
            return b""
        return self._reply.keep_alive().encode() if self._request.stream else super()._filler()

    async def _fail_late(self, error: ApiError) -> None:
        if self._request.stream:
            await self._writer.write(self._reply.error_events(error).encode(), is_last=True)
        elif isinstance(self._writer, keep_alive.RelayWriter):
            await self._writer.write_error(error)
        else:
            await super()._fail_late(error)

    def _make_headers(self) -> dict[str, str]:
        headers = (_STREAM_HEADERS if self._request.stream else WHOLE_HEADERS) | UNBUFFERED
        plan = (self._generation.plan if self._generation else None) or self._first_plan
        # While a request is held, nobody knows at which precision it will run.
        if plan and (self._has_tokens or any(each.epoch == plan.epoch for each in self._gateway.serving_plans())):
            headers |= precision_headers(plan)
        return headers


def cache_scope(http: Request, salt: str) -> bytes:
    """Keeps the prefix cache apart by API key and salt, since how soon an answer starts shows what was asked before."""
    keys = [salt, *(http.headers.get(name) for name in KEY_HEADERS)]
    return hashlib.sha256(repr(keys).encode()).digest()


def precision_headers(plan: ReplicaPlan) -> dict[str, str]:
    link_precision = max((shard.link for shard in plan.shards), key=lambda precision: precision.rank)
    return {"X-Shardwright-Precision": plan.precision, "X-Shardwright-Link-Precision": link_precision}
