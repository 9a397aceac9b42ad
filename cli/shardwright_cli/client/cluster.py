"""Finding models in the user's cluster."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

from shardwright.api import labels
from shardwright.api.spec import KIND, PLURAL
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import GATEWAY
from shardwright.records import Json
from shardwright_cli.flags import PROGRAM, Target
from shardwright_operator.kube.client.api import CLUSTERS, EVENTS, PODS, KubeApi, KubeApiError, connect
from shardwright_operator.kube.pod_status import is_routable

_NAME = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_KIND_PREFIX = re.compile(rf"^(ic|{KIND}|{PLURAL})(\.shardwright\.dev)?/", re.IGNORECASE)  # as kubectl writes names
_CURES: dict[int, str] = {
    0: "check that the cluster is up, or choose another with --context",
    HTTPStatus.UNAUTHORIZED: "the cluster does not accept your credentials, so log in again",
    HTTPStatus.FORBIDDEN: "ask the cluster's administrator for that right, or choose another --namespace or --context",
}


class Cluster:
    def __init__(self, api: KubeApi, target: Target) -> None:
        self.api, self._target = api, target
        self.namespace = _checked("namespace", target.namespace or api.namespace)

    async def models(self, everywhere: bool = False) -> list[Json]:
        try:
            return await self.api.list(CLUSTERS, None if everywhere else self.namespace)
        except KubeApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            cure = "install it with helm install shardwright helm/shardwright, or choose another --context"
            raise ShardwrightError(f"Shardwright's CRD is not in the cluster at {self.api.server}; {cure}") from None

    async def model(self, name: str | None) -> Json:
        """The one of that name, or the only one."""
        if name is not None:
            name = _checked("model", _KIND_PREFIX.sub("", name))
            if found := await self.api.get(CLUSTERS, self.namespace, name):
                return found
        others = []
        try:
            others = await self.models()
        except KubeApiError:
            if name is None:  # with a name, the list is only for the message
                raise
        if name is None and len(others) == 1:
            return others[0]
        names = ", ".join(item["metadata"]["name"] for item in others)
        if name is None and others:
            raise ShardwrightError(f"namespace {self.namespace} has {len(others)} models; name one of {names}")
        everywhere = Target(None, self._target.context, self._target.kubeconfig).flags()
        cure = f"it has {names}" if others else f"{PROGRAM} status -A{everywhere} lists those of all namespaces"
        raise ShardwrightError(f"namespace {self.namespace} has no model{f' {name}' if name else ''}; {cure}")

    async def events(self, model: Json) -> list[Json]:
        """None for a user who may not read them."""
        with suppress(KubeApiError):
            selector = f"involvedObject.uid={model['metadata']['uid']}"
            return await self.api.list(EVENTS, model["metadata"]["namespace"], field_selector=selector)
        return []

    async def gateway_pod(self, name: str) -> str | None:
        """One that the model's Service sends requests to."""
        selector = f"{labels.CLUSTER}={name},{labels.COMPONENT}={GATEWAY}"
        pods = await self.api.list(PODS, self.namespace, label_selector=selector)
        return next((pod["metadata"]["name"] for pod in pods if is_routable(pod)), None)


def _checked(what: str, name: str) -> str:
    """Names go into the paths of requests."""
    if not _NAME.fullmatch(name):
        raise ShardwrightError(f"{name!r} cannot name a {what}: names have lower-case letters, digits and dashes")
    return name


@asynccontextmanager
async def open_cluster(
    target: Target, otherwise: str = "give a gateway's address with --url"
) -> AsyncIterator[Cluster]:
    """Adds the cure to what the API server says. `otherwise` is how the verb works with no cluster."""
    connected = False
    try:
        async with connect(in_cluster=False, kubeconfig=target.kubeconfig, context=target.context) as api:
            connected = True
            yield Cluster(api, target)
    except KubeApiError as error:
        cure = _CURES.get(error.status, "try again") if connected else None
        raise ShardwrightError("; ".join(filter(None, [str(error), cure, f"or {otherwise}"]))) from None
