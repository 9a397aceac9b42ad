"""What the kubelet asks. A restart cures what is stuck, but not an API server that is away."""

import logging
import time

from aiohttp import web

from shardwright_operator.kube.cache.watching import Watches
from shardwright_operator.kube.leader_election import LeaderElection
from shardwright_operator.kube.manager import Manager

log = logging.getLogger(__name__)
HEALTH_PORT = 8080
STUCK_SECONDS = 300


def why_stuck(lease: LeaderElection, supervisor: Manager, seconds: float = STUCK_SECONDS) -> str | None:
    since = time.monotonic() - seconds
    stuck = ["the election"] * (lease.tried < since)
    if lease.failed < since:  # otherwise turns may be queueing for lists that time out
        stuck += supervisor.stuck(since)
    return f"stuck for {seconds:g} s: {', '.join(stuck)}" if stuck else None


def routes(lease: LeaderElection, supervisor: Manager, watches: Watches) -> list[web.RouteDef]:
    """They run on the loops' event loop, so they do not answer while that is blocked."""

    async def alive(_: web.Request) -> web.Response:
        if reason := why_stuck(lease, supervisor):
            log.error(reason)
        return web.Response(status=500 if reason else 200, text=reason or "ok")

    async def ready(_: web.Request) -> web.Response:
        if lease.was_read and watches.have_begun:
            return web.Response(text="ok")
        return web.Response(status=503, text="it has not yet read its Lease and the InferenceClusters; see its log")

    return [web.get("/healthz", alive), web.get("/readyz", ready)]
