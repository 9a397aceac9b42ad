"""The life of a request for embeddings: wait for a model, tokenize the inputs, run them, and reply."""

from collections.abc import Iterator
from functools import partial

from fastapi import Request

from shardwright.api.plan import ReplicaPlan
from shardwright.model.storage import F32
from shardwright_gateway.api import keep_alive
from shardwright_gateway.api.admission import AdmissionTicket
from shardwright_gateway.api.generate import UNBUFFERED, WHOLE_HEADERS, WorkingResponse, cache_scope, precision_headers
from shardwright_gateway.dialects.embeddings import EmbeddingsRequest
from shardwright_gateway.gateway import Gateway
from shardwright_gateway.processing.embedding import EmbeddingRun, check_embeddings, tokenize_inputs
from shardwright_gateway.tasks import run_in_thread


class EmbeddingsResponse(WorkingResponse):
    """The response to a request for embeddings."""

    def __init__(self, gateway: Gateway, http: Request, body: EmbeddingsRequest) -> None:
        super().__init__(gateway, http)
        self._body = body
        self._plan: ReplicaPlan | None = None

    async def _answer(self) -> None:
        with self._kept_alive(keep_alive.WHOLE_SILENCE_SECONDS):
            parts = await self._embed()
        is_last = False
        while not is_last:
            data, is_last = await run_in_thread(partial(next, parts), "writing a reply")
            await self._writer.write(data, is_last)

    async def _embed(self) -> Iterator[tuple[bytes, bool]]:
        gateway, body = self._gateway, self._body
        ticket = AdmissionTicket.of(self._http)
        while True:
            model, balancer, plan = await gateway.wait_for_model()
            pooling, dimensions = check_embeddings(model, len(body.input), body.dimensions)
            tokenize = partial(tokenize_inputs, model, body.input, plan.max_seq_len, body.add_special_tokens)
            inputs = await ticket.run_in_thread(tokenize)
            if not balancer.is_closed:  # or else the model was replaced meanwhile
                break
        self._plan = plan
        ticket.reserve_for_response(F32.size(len(inputs) * dimensions))
        run = EmbeddingRun(model, pooling, balancer, gateway.meter, cache_scope(self._http, body.cache_salt))
        vectors = await run.run(inputs, dimensions)
        self._plan = run.plan
        name = gateway.assignment.name if gateway.assignment else ""
        return body.reply_parts(vectors, name, sum(map(len, inputs)))

    def _make_headers(self) -> dict[str, str]:
        return WHOLE_HEADERS | UNBUFFERED | (precision_headers(self._plan) if self._plan else {})
