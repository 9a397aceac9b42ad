"""What workers and gateways share as processes: flags, sockets, control routes, probes and a saved assignment."""

import argparse
import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.types import ASGIApp

from shardwright.protocol.control import CONTROL_PORT, LINK_PORT, OPERATOR_PORT, Assignment, MemberReport, identity
from shardwright.records import Json
from shardwright.runtime import logs
from shardwright.runtime.http_servers import OPEN_TO_ALL, operator_only
from shardwright.runtime.metrics import CONTENT_TYPE, RoundTripMetric, exposition
from shardwright.runtime.probes import Prober
from shardwright.runtime.tls import Credentials

log = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, **options: Any) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                lifespan="off",
                timeout_keep_alive=75,
                timeout_graceful_shutdown=1,
                **options,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A process has several servers, and decides itself in what order they stop."""
        yield


class Member:
    def __init__(self, port: int) -> None:
        """Reads the flags, and opens sockets for health, for the operator, for probes and on `port`."""
        parser = argparse.ArgumentParser(description="Started by the operator or by shardwright run.")
        parser.add_argument("--cluster", required=True, help="the InferenceCluster's uid")
        parser.add_argument("--name", required=True)
        parser.add_argument("--saved", type=Path, nargs="*", default=[], help="assignments; the first is kept current")
        parser.add_argument("--tls", type=Path, required=True, metavar="FOLDER", help="its certificate and keys")
        parser.add_argument("--plain-links", action="store_true", help="use them only for the operator and probes")
        parser.add_argument("--sockets", nargs=4, type=int, metavar="FD", help="inherited, in place of the usual ports")
        parser.add_argument("--exit-with-parent", action="store_true", help="exit when standard input closes")
        parser.add_argument("--log-level", default="info", help=f"unless {logs.LEVEL_VARIABLE} is set")
        flags = parser.parse_args()
        logs.configure(logs.LogOptions.read(os.environ, flags.log_level), sees_prompts=True)
        if flags.exit_with_parent:
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        self.cluster_uid: str = flags.cluster
        self.name: str = flags.name
        self._credentials = Credentials(flags.tls)
        self.credentials = None if flags.plain_links else self._credentials  # for links
        self._saved: list[Path] = flags.saved
        self._assignment: Assignment | None = None
        self._digest: str | None = None
        if flags.sockets:
            self._control, self._operator, self.socket, probes = (socket.socket(fileno=fd) for fd in flags.sockets)
        else:
            self._control, self._operator, self.socket = map(_listen, (CONTROL_PORT, OPERATOR_PORT, port))
            probes = socket.socket(self._control.family, socket.SOCK_DGRAM)
            probes.bind(("", LINK_PORT))
        self.prober = Prober(self.cluster_uid, self.name, probes, self._credentials.probe_keys)

    async def serve(
        self, assign: Callable[[Assignment], None], report: Callable[[], MemberReport], registry: CollectorRegistry
    ) -> None:
        """Take up the saved assignment, so that no operator is needed to come back, and then take orders."""
        me = identity(self.cluster_uid, self.name)
        public, guarded = FastAPI(openapi_url=None), FastAPI(openapi_url=None)
        registry.register(RoundTripMetric(self.name, lambda: self._assignment, self.prober.reports))
        ProcessCollector(registry=registry)

        def take(assignment: Assignment) -> None:
            self._assignment, self._digest = assignment, assignment.digest()
            self.prober.aim(assignment.addresses)
            assign(assignment)

        @public.get("/health")
        async def health() -> Json:
            return {"status": "ok"}

        @public.get("/metrics")
        async def metrics() -> Response:
            return Response(exposition(registry), media_type=CONTENT_TYPE)

        @guarded.get("/report")
        async def get_report(known: str = "") -> Json:
            common = {"identity": me, "assignment": self._digest, "links": self.prober.reports()}
            return report().beyond(known).model_copy(update=common).to_json()

        @guarded.put("/assignment")
        async def put_assignment(assignment: Assignment, to: str, known: str = "") -> Json:
            if to != me:
                raise HTTPException(409, "this assignment is for another member")
            take(assignment)
            self._save(assignment)
            return await get_report(known)

        if saved := self._load():
            take(saved)
        await asyncio.gather(
            HttpServer(guarded, **operator_only(self._credentials)).serve([self._operator]),
            HttpServer(public, **OPEN_TO_ALL).serve([self._control]),
        )

    def _load(self) -> Assignment | None:
        found = []
        for path in self._saved:
            with suppress(OSError, ValueError):
                found.append(Assignment.model_validate_json(path.read_bytes()))
        return max(found, key=lambda assignment: assignment.epoch, default=None)

    def _save(self, assignment: Assignment) -> None:
        for path in self._saved[:1]:
            try:
                draft = path.with_suffix(".new")
                draft.write_text(assignment.model_dump_json(by_alias=True))
                draft.replace(path)
            except OSError as error:
                log.warning("cannot save the assignment: %s", error)


def _exit_with_parent() -> None:
    # The pipe closes however the parent ends, even by SIGKILL.
    while os.read(0, 1024):
        pass
    os._exit(0)


def _listen(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    return socket.create_server(("", port), backlog=1024)
