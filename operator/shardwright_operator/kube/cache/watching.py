"""The watches on the API server, which are all that kopf is used for.

The handlers only pass events on. They write nothing to objects and add no finalizer.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from itertools import chain, repeat
from typing import Any, cast

import kopf

from shardwright.api.spec import GROUP
from shardwright.records import Json
from shardwright_operator.kube.cache.lists import MANAGED_SELECTOR, Listing
from shardwright_operator.kube.client.api import CLUSTERS, NODES, OWNED, PODS, KubeApi, KubeApiError

log = logging.getLogger(__name__)
WatchHandler = Callable[[Json, bool, bool], None]  # an object, whether it was deleted, and whether it was only listed
_RETRY_SECONDS = 3


class Watches:
    """The watches on InferenceClusters, Nodes and the operator's own objects. They restart whenever they end."""

    def __init__(self, api: KubeApi, namespaces: Sequence[str]) -> None:
        self.have_started = False
        self._api = api
        self._namespaces = namespaces

    async def run(self, handler: WatchHandler, on_gap: Callable[[], None]) -> None:
        """Call `handler` for each event until cancelled, and `on_gap` after a time in which events were missed.

        kopf ends at any error in a watch, and then cancels every task of its event loop. So it gets a loop of its own.
        """
        loop = asyncio.get_running_loop()
        quieten_kopf()

        def pass_on(body: Json, deleted: bool, relisted: bool) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(handler, body, deleted, relisted)

        while True:
            try:
                await Listing(self._api, CLUSTERS, self._namespaces).items()  # kopf looks for the CRD only once
                self.have_started = True
                await _in_thread(lambda: asyncio.run(_watch(pass_on, self._namespaces)))
            except KubeApiError as error:
                advice = "; install the CRD" if error.status == HTTPStatus.NOT_FOUND else ""
                log.warning("cannot list InferenceClusters: %s%s", error, advice)
            except Exception as error:
                log.warning("the watches ended, and will start again: %r", error)
            await asyncio.sleep(_RETRY_SECONDS)
            on_gap()


def quieten_kopf() -> None:
    """Keep kopf from logging every retry of a request, and from warning that its thread gets no signals.

    The filter goes on the handlers, because one on the `kopf` logger would not see the records of its children.
    """
    for handler in logging.getLogger().handlers:
        handler.addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    if record.name.partition(".")[0] != "kopf":
        return True
    message = record.getMessage()
    is_repeated_retry = "will retry" in message and "attempt #1 " not in message
    return not (is_repeated_retry or "OS signals" in message)


async def _in_thread(work: Callable[[], None]) -> None:
    """Run `work` on a daemon thread. With asyncio.to_thread, the process would wait for it at exit."""
    outcome = Future[None]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(RuntimeError(error))

    threading.Thread(target=run, name="watches", daemon=True).start()
    await asyncio.wrap_future(outcome)


class _EndlessBackoffs:
    """The seconds between kopf's retries. It is no iterator, since kopf starts over for each request."""

    def __iter__(self) -> Iterator[float]:
        return chain([0.5, 1, 1, 2], repeat(_RETRY_SECONDS))


async def _watch(handler: WatchHandler, namespaces: Sequence[str]) -> None:
    registry = kopf.OperatorRegistry()
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # which would need the right to list CRDs and namespaces
    settings.persistence.finalizer = f"{GROUP}/unused"  # or kopf strips other kopf operators' finalizers
    settings.watching.server_timeout = 240  # without these two, a watch can go silent
    settings.watching.client_timeout = 270
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = NODES.page // 2
    settings.queueing.idle_timeout = 0.1  # kopf keeps each object in memory for this long
    settings.networking.error_backoffs = _EndlessBackoffs()
    settings.process.ultimate_exiting_timeout = None  # or it kills the process ten minutes after it ends

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        deleted = event["type"] == "DELETED"
        relisted = event["type"] is None
        handler(dict(event["object"]), deleted, relisted)

    for kind in (CLUSTERS, NODES, PODS, *OWNED.values()):
        group, _, version = kind.api_version.rpartition("/")
        kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)(on_event)
        if kind not in (CLUSTERS, NODES):
            settings.watching.label_selectors[group, version, kind.plural] = MANAGED_SELECTOR

    @kopf.on.login(registry=registry)
    async def login(**options: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**options) or kopf.login_with_kubeconfig(**options)

    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=not namespaces,
        namespaces=namespaces,
        standalone=True,
        identity=cast(Any, "shardwright"),  # by default kopf looks up a user name, and the pod's user has none
    )
