"""The routes that show how a model stands."""

from fastapi import APIRouter

from shardwright.records import Json
from shardwright_gateway.gateway import Gateway


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/status")
    async def status() -> Json:
        plan, serving, (running, waiting) = gateway.plan(), gateway.serving(), gateway.load()
        return {
            "name": gateway.assignment.name if gateway.assignment else None,
            "ready": serving is not None,
            "message": "" if serving else gateway.why_not_serving(),
            "plan": plan.shown().to_json() if plan else None,
            "requests": {"running": running, "waiting": waiting},
            "cacheTokens": gateway.cache(),
        }

    return router
