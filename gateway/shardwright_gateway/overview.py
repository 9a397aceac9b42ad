"""The routes that show how a model stands."""

import time

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from shardwright.control import Standing
from shardwright.records import Json
from shardwright.spec import shown_source
from shardwright_gateway import page
from shardwright_gateway.gateway import Gateway


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    router.include_router(page.routes())

    @router.get("/health")
    async def health() -> Response:
        if gateway.serving():
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable", "message": gateway.why_not_serving()}, 503)

    @router.get("/status")
    async def status() -> Json:
        plan, serving, (running, waiting) = gateway.plan(), gateway.serving(), gateway.load()
        assignment = gateway.assignment
        newest = assignment.plans[-1] if assignment and assignment.plans else None
        return {
            "name": assignment.name if assignment else None,
            "ready": serving is not None,
            "message": "" if serving else gateway.why_not_serving(),
            "plan": plan.shown().to_json() if plan else None,
            "requests": {"running": running, "waiting": waiting},
            "cacheTokens": gateway.cache(),
            "source": shown_source((plan or assignment).model.source) if assignment else None,
            "nextPlan": newest.shown().to_json() if newest and newest is not plan else None,
            **(assignment.standing if assignment else Standing()).to_json(),
            "changes": gateway.history.to_json(),
            "recent": gateway.meter.recent.to_json(),
            "now": int(time.time()),
        }

    return router
