"""kopf's part: watching, and the liveness route. Event handlers write nothing to objects and add no finalizer."""

from collections.abc import Callable
from typing import Any, cast

import kopf

from shardwright.records import Json
from shardwright.spec import GROUP
from shardwright_operator.kube.api import CLUSTERS, NODES, OWNED, PODS
from shardwright_operator.kube.lists import OURS

HEALTH_PORT = 8080


async def watch(notice: Callable[[Json, bool], None]) -> None:
    """Until SIGTERM. `notice` gets each object that changes, and whether it was deleted."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # which would need the right to list CRDs and namespaces
    settings.persistence.finalizer = f"{GROUP}/unused"  # or kopf strips other kopf operators' finalizers
    settings.watching.server_timeout, settings.watching.client_timeout = 240, 270  # or a watch can go silent
    settings.watching.connect_timeout = 10

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        notice(dict(event["object"]), event["type"] == "DELETED")

    for kind in (CLUSTERS, NODES, PODS, *OWNED.values()):
        group, _, version = kind.api_version.rpartition("/")
        kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)(on_event)
        if kind not in (CLUSTERS, NODES):
            settings.watching.label_selectors[group, version, kind.plural] = OURS

    @kopf.on.login(registry=registry)
    async def login(**options: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**options) or kopf.login_with_kubeconfig(**options)

    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=True,
        standalone=True,
        identity=cast(Any, "shardwright"),  # by default kopf looks up a user name, and the pod's user has none
        liveness_endpoint=f"http://0.0.0.0:{HEALTH_PORT}/healthz",
    )
