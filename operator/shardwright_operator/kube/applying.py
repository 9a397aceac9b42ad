"""Making an InferenceCluster's objects match what is wanted, with no write while they do."""

from shardwright.records import Json, digest
from shardwright_operator.kube.api import OWNED, Api, ApiError
from shardwright_operator.kube.lists import Lists

Key = tuple[str, str]  # kind and name


class Applier:
    def __init__(self, api: Api, lists: Lists, uid: str) -> None:
        self._api, self._lists, self._uid = api, lists, uid
        self._applied: dict[Key, tuple[str, object]] = {}

    async def existing(self) -> dict[Key, Json]:
        found: dict[Key, Json] = {}
        for kind, listing in self._lists.owned.items():
            found |= {(kind, item["metadata"]["name"]): item for item in await listing.items() if self._owns(item)}
        return found

    def _owns(self, item: Json) -> bool:
        return any(owner["uid"] == self._uid for owner in item["metadata"].get("ownerReferences", []))

    async def converge(self, wanted: list[Json], untouched: set[Key]) -> None:
        """Apply `wanted`, and delete what is neither that nor `untouched`."""
        existing = await self.existing()
        bodies = {(body["kind"], body["metadata"]["name"]): body for body in wanted}
        for key in existing.keys() - bodies.keys() - untouched:
            await self._api.delete(OWNED[key[0]], existing[key])
            self._applied.pop(key, None)
            self._lists.owned[key[0]].expire()
        for key, body in bodies.items():
            if key not in existing:
                await self._check_free(key, body["metadata"]["namespace"])
            elif self._applied.get(key) == (digest(body), _version(existing[key])):
                continue
            self._applied[key] = (digest(body), _version(await self._api.apply(OWNED[key[0]], body)))
            self._lists.owned[key[0]].expire()

    async def _check_free(self, key: Key, namespace: str) -> None:
        """Applying would take over an object of that name, and deleting the InferenceCluster would then delete it."""
        other = await self._api.get(OWNED[key[0]], namespace, key[1])
        if other and not self._owns(other):
            raise ApiError(f"the {key[0]} {key[1]} belongs to something else; rename the InferenceCluster", 422)


def _version(item: Json) -> object:
    """Changes when someone edits the object, but not when its own status does."""
    metadata = item["metadata"]
    return metadata["uid"], metadata.get("generation") or metadata["resourceVersion"], metadata.get("labels")
