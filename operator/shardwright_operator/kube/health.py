"""The operator's liveness and readiness probes.

A restart cures an operator that is stuck, but not an API server that is away, so only the first fails liveness.
"""

import logging
import time

from aiohttp import web

from shardwright_operator.kube.cache.watching import Watches
from shardwright_operator.kube.leader_election import LeaderElection
from shardwright_operator.kube.manager import Manager

log = logging.getLogger(__name__)
HEALTH_PORT = 8080
STUCK_SECONDS = 300


def why_stuck(election: LeaderElection, manager: Manager, seconds: float = STUCK_SECONDS) -> str | None:
    """Name what has made no progress for `seconds`, or return None."""
    since = time.monotonic() - seconds
    stuck = []
    if election.attempted_at < since:
        stuck.append("the election")
    if election.failed_at < since:  # otherwise reconciles may be queueing for lists that time out
        stuck += manager.stuck(since)
    return f"stuck for {seconds:g} s: {', '.join(stuck)}" if stuck else None


def routes(election: LeaderElection, manager: Manager, watches: Watches) -> list[web.RouteDef]:
    """Build the probes' routes. They run on the reconcilers' event loop, so they are silent while it is blocked."""

    async def liveness(_: web.Request) -> web.Response:
        if reason := why_stuck(election, manager):
            log.error(reason)
            return web.Response(status=500, text=reason)
        return web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        if election.has_read_lease and watches.have_started:
            return web.Response(text="ok")
        return web.Response(status=503, text="it has not yet read its Lease and the InferenceClusters; see its log")

    return [web.get("/healthz", liveness), web.get("/readyz", readiness)]
