"""The command's queries to the user's Kubernetes cluster."""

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
_ADVICE: dict[int, str] = {
    0: "check that the cluster is up, or choose another with --context",
    HTTPStatus.UNAUTHORIZED: "the cluster does not accept your credentials, so log in again",
    HTTPStatus.FORBIDDEN: "ask the cluster's administrator for that right, or choose another --namespace or --context",
}


class Cluster:
    """A connection to the user's cluster, in the namespace that the flags or the kubeconfig name."""

    def __init__(self, api: KubeApi, target: Target) -> None:
        self.api = api
        self._target = target
        self.namespace = _checked("namespace", target.namespace or api.namespace)

    async def models(self, all_namespaces: bool = False) -> list[Json]:
        try:
            return await self.api.list(CLUSTERS, None if all_namespaces else self.namespace)
        except KubeApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            advice = "install it with helm install shardwright helm/shardwright, or choose another --context"
            raise ShardwrightError(f"Shardwright's CRD is not in the cluster at {self.api.server}; {advice}") from None

    async def model(self, name: str | None) -> Json:
        """Return the InferenceCluster of that name or, without a name, the only one."""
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
        flags = self._target.in_namespace(None).flags()
        advice = f"it has {names}" if others else f"{PROGRAM} status -A{flags} lists those of all namespaces"
        missing = f"model {name}" if name else "model"
        raise ShardwrightError(f"namespace {self.namespace} has no {missing}; {advice}")

    async def events(self, model: Json) -> list[Json]:
        """List the model's Events. The list is empty for a user who may not read them."""
        with suppress(KubeApiError):
            selector = f"involvedObject.uid={model['metadata']['uid']}"
            return await self.api.list(EVENTS, model["metadata"]["namespace"], field_selector=selector)
        return []

    async def gateway_pod(self, name: str) -> str | None:
        """Name a pod that the model's Service sends requests to."""
        selector = f"{labels.CLUSTER}={name},{labels.COMPONENT}={GATEWAY}"
        pods = await self.api.list(PODS, self.namespace, label_selector=selector)
        return next((pod["metadata"]["name"] for pod in pods if is_routable(pod)), None)


def _checked(what: str, name: str) -> str:
    """Check that the name is valid, since it goes into the paths of requests."""
    if not _NAME.fullmatch(name):
        raise ShardwrightError(f"{name!r} cannot name a {what}: names have lower-case letters, digits and dashes")
    return name


@asynccontextmanager
async def open_cluster(
    target: Target, otherwise: str = "give a gateway's address with --url"
) -> AsyncIterator[Cluster]:
    """Connect to the cluster, and add advice to any error of the API server's.

    `otherwise` tells the user how the command works without a cluster.
    """
    connected = False
    try:
        async with connect(in_cluster=False, kubeconfig=target.kubeconfig, context=target.context) as api:
            connected = True
            yield Cluster(api, target)
    except KubeApiError as error:
        advice = _ADVICE.get(error.status, "try again") if connected else None
        raise ShardwrightError("; ".join(filter(None, [str(error), advice, f"or {otherwise}"]))) from None
