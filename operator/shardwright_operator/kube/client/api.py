"""Requests to the API server, in plain JSON."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http.client import responses
from typing import Any

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.exceptions import ApiException
from kubernetes.aio.dynamic.client import DynamicClient

from shardwright.api.spec import API_VERSION, PLURAL
from shardwright.errors import ShardwrightError
from shardwright.records import Json
from shardwright_operator.kube.client.kubeconfig import KubeconfigError, read_kubeconfig

FIELD_MANAGER = "shardwright"
_TIMEOUT_SECONDS = 10
_PING_SECONDS = 20


class KubeApiError(ShardwrightError):
    reason = "Rejected"

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Trying again will not help, so the user has to hear of it."""
        return self.status in (400, 403, 422)


@dataclass(frozen=True)
class ResourceKind:
    api_version: str
    plural: str
    page: int = 200  # objects are whole until they are trimmed, and a process keeps what memory it once took

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "apis" if "/" in self.api_version else "api"
        steps = [root, self.api_version, namespace and f"namespaces/{namespace}", self.plural, name]
        return "/" + "/".join(filter(None, steps))


CLUSTERS = ResourceKind(API_VERSION, PLURAL)
NODES, PODS, EVENTS = ResourceKind("v1", "nodes", page=50), ResourceKind("v1", "pods"), ResourceKind("v1", "events")
CLAIMS, SECRETS = ResourceKind("v1", "persistentvolumeclaims"), ResourceKind("v1", "secrets")
LEASES = ResourceKind("coordination.k8s.io/v1", "leases")
OWNED = {
    "ConfigMap": ResourceKind("v1", "configmaps"),
    "Service": ResourceKind("v1", "services"),
    "PodDisruptionBudget": ResourceKind("policy/v1", "poddisruptionbudgets"),
    "NetworkPolicy": ResourceKind("networking.k8s.io/v1", "networkpolicies"),
    "Deployment": ResourceKind("apps/v1", "deployments"),
}


def without_managers(item: Json) -> Json:
    item["metadata"].pop("managedFields", None)
    return item


class KubeApi:
    def __init__(self, client: ApiClient, namespace: str, may_write: Callable[[], bool] = lambda: True) -> None:
        self._may_write = may_write
        self.namespace = namespace  # the kubeconfig's own
        self.server: str = client.configuration.host
        self._client = DynamicClient(client)  # never awaited: with known paths it needs no discovery

    def writing_while(self, may_write: Callable[[], bool]) -> "KubeApi":
        return KubeApi(self._client.client, self.namespace, may_write)

    async def _request(self, method: str, path: str, body: object = None, **options: Any) -> Json:
        if method != "get" and not self._may_write():
            raise KubeApiError("this replica no longer leads")
        try:
            answer: Json = await self._client.request(
                method, path, body, serializer=lambda _, data: data, _request_timeout=_TIMEOUT_SECONDS, **options
            )
            return answer
        except ApiException as error:
            message = error.reason
            with suppress(ValueError, TypeError, KeyError):
                message = json.loads(error.body or "")["message"]
            raise KubeApiError(str(message), error.status or 0) from None
        except (aiohttp.ClientError, OSError) as error:
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> KubeApiError:
        cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
        return KubeApiError(f"cannot reach the API server at {self.server}: {str(cause) or 'no answer'}")

    @asynccontextmanager
    async def websocket(self, path: str, protocol: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        client = self._client.client
        _, url, headers, *_ = await client.param_serialize("GET", path, auth_settings=["BearerToken"])
        async with aiohttp.ClientSession(trust_env=True) as http:
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    socket = await http.ws_connect(
                        url,
                        protocols=[protocol],
                        headers=headers,
                        ssl=client.rest_client.ssl_context,
                        server_hostname=client.configuration.tls_server_name,
                        proxy=client.configuration.proxy,
                        heartbeat=_PING_SECONDS,
                        timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    )
            except aiohttp.WSServerHandshakeError as error:
                refusal = f"{error.status} {responses.get(error.status, '')}"
                raise KubeApiError(
                    f"the API server answers {refusal} to {path.partition('?')[0]}", error.status
                ) from None
            except (aiohttp.ClientError, OSError) as error:
                raise self._unreachable(error) from None
            async with socket:
                yield socket

    async def list(
        self,
        kind: ResourceKind,
        namespace: str | None = None,
        /,
        *,
        trim: Callable[[Json], Json] = without_managers,
        **selectors: Any,
    ) -> list[Json]:
        """With no namespace, in all."""
        items: list[Json] = []
        token = None
        while True:
            page = await self._request("get", kind.path(namespace), None, limit=kind.page, _continue=token, **selectors)
            items += map(trim, page.pop("items"))
            if not (token := page["metadata"].get("continue")):
                return items

    async def get(self, kind: ResourceKind, namespace: str, name: str) -> Json | None:
        try:
            return await self._request("get", kind.path(namespace, name))
        except KubeApiError as error:
            if error.status != 404:
                raise
            return None

    async def create(self, kind: ResourceKind, body: Json) -> Json:
        return await self._request("post", kind.path(body["metadata"].get("namespace")), body)

    async def apply(self, kind: ResourceKind, body: Json) -> Json:
        options = {"field_manager": FIELD_MANAGER, "force_conflicts": "true"}
        return await self._request(
            "patch", _path(kind, body), body, content_type="application/apply-patch+yaml", **options
        )

    async def replace(self, kind: ResourceKind, body: Json) -> Json:
        """If it has a resourceVersion, fails if the object has changed since."""
        return await self._request("put", _path(kind, body), body)

    async def replace_part(self, kind: ResourceKind, item: Json, part: str, value: Json) -> Json:
        """Unlike applying, this drops the fields that others added. Only in this very object."""
        steps = [
            {"op": "test", "path": "/metadata/uid", "value": item["metadata"]["uid"]},
            {"op": "add", "path": f"/{part}", "value": value},
        ]
        options = {"field_manager": FIELD_MANAGER, "content_type": "application/json-patch+json"}
        return await self._request("patch", _path(kind, item), steps, **options)

    async def replace_status(self, kind: ResourceKind, body: Json) -> Json:
        """Fails if the object has changed since it was read."""
        return await self._request("put", f"{_path(kind, body)}/status", body)

    async def delete(self, kind: ResourceKind, item: Json) -> None:
        """Only this very object, not a later one of its name."""
        try:
            await self._request("delete", _path(kind, item), {"preconditions": {"uid": item["metadata"]["uid"]}})
        except KubeApiError as error:
            if error.status not in (404, 409):
                raise


def _path(kind: ResourceKind, item: Json) -> str:
    return kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])


@asynccontextmanager
async def connect(
    in_cluster: bool, kubeconfig: str | None = None, context: str | None = None
) -> AsyncIterator[KubeApi]:
    settings, namespace = Configuration(), "default"
    try:
        if in_cluster:
            config.load_incluster_config(client_configuration=settings)
        else:
            found = read_kubeconfig(kubeconfig)
            loader = await config.load_kube_config(found.files, found.choose(context), settings)
            namespace = loader.current_context["context"].get("namespace") or namespace
        client = ApiClient(settings)  # which reads the certificates
    except KubeconfigError as error:
        raise KubeApiError(str(error)) from None
    except Exception as error:  # a damaged kubeconfig raises all sorts
        raise KubeApiError(
            f"the cluster's address or credentials cannot be used: {error}; check the kubeconfig"
        ) from None
    async with client:
        yield KubeApi(client, namespace)
