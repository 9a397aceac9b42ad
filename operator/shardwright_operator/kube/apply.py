"""Making an InferenceCluster's objects match what is wanted, with no write while they do."""

from copy import deepcopy

from shardwright.records import Json, digest
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.client.api import FIELD_MANAGER, OWNED, KubeApi, KubeApiError

ObjectKey = tuple[str, str]  # kind and name
_PASSING = ("Deployment", "NetworkPolicy")  # a surplus one of another kind is a user's copy
_RESTARTED = "kubectl.kubernetes.io/restartedAt"


class Applier:
    def __init__(self, api: KubeApi, lists: Lists, uid: str) -> None:
        self._api, self._lists, self._uid = api, lists, uid
        self._applied: dict[ObjectKey, tuple[str, object]] = {}

    async def existing(self) -> dict[ObjectKey, Json]:
        found: dict[ObjectKey, Json] = {}
        for kind, listing in self._lists.owned.items():
            found |= {(kind, item["metadata"]["name"]): item for item in await listing.owned_by(self._uid)}
        return found

    def _owns(self, item: Json) -> bool:
        return any(owner["uid"] == self._uid for owner in item["metadata"].get("ownerReferences", []))

    async def converge(self, wanted: list[Json], untouched: set[ObjectKey]) -> None:
        """Apply `wanted`, and delete what is neither that nor `untouched`."""
        existing = await self.existing()
        bodies = {(body["kind"], body["metadata"]["name"]): body for body in wanted}
        surplus = [key for key in existing.keys() - bodies.keys() - untouched if key[0] in _PASSING]
        runs, refusal = any(kind == "Deployment" for kind, _ in existing), None
        for key in [*surplus, *bodies]:
            try:
                await self._converge_one(key, bodies.get(key), existing.get(key))
            except KubeApiError as error:
                # A model that runs must get a worker's replacement, whatever else is refused.
                if not (runs and error.is_refusal):
                    raise
                refusal = refusal or error
        if refusal:
            raise refusal

    async def _converge_one(self, key: ObjectKey, body: Json | None, found: Json | None) -> None:
        if body is None:
            assert found is not None
            await self._api.delete(OWNED[key[0]], found)
            self._applied.pop(key, None)
        elif found is None or self._applied.get(key) != (digest(body), _version(found)):
            self._applied[key] = (digest(body), _version(await self._write(key, body)))
        else:
            return
        self._lists.owned[key[0]].expire()

    async def _write(self, key: ObjectKey, body: Json) -> Json:
        kind, part = OWNED[key[0]], "spec" if "spec" in body else "data"
        if found := await self._api.get(kind, body["metadata"]["namespace"], key[1]):
            # Applying would take it over, and deleting the InferenceCluster would then delete it.
            if not self._owns(found):
                raise KubeApiError(f"the {key[0]} {key[1]} belongs to something else; rename the InferenceCluster", 422)
            # Applying keeps what others added, and fails if that clashes, as a second port of one name does.
            if _was_edited(found, part):
                await self._api.replace_part(kind, found, part, _with_restart(body[part], found.get(part, {})))
        return await self._api.apply(kind, body)


def _was_edited(item: Json, part: str) -> bool:
    return any(
        f"f:{part}" in entry.get("fieldsV1", {}) and (entry["manager"], entry["operation"]) != (FIELD_MANAGER, "Apply")
        for entry in item["metadata"].get("managedFields", [])
    )


def _with_restart(wanted: Json, found: Json) -> Json:
    """Undoing `kubectl rollout restart` would stop the restart, or make a second one."""
    if when := found.get("template", {}).get("metadata", {}).get("annotations", {}).get(_RESTARTED):
        wanted = deepcopy(wanted)
        wanted["template"]["metadata"].setdefault("annotations", {})[_RESTARTED] = when
    return wanted


def _version(item: Json) -> object:
    """Changes when someone edits the object, but not when its own status does."""
    metadata = item["metadata"]
    return metadata["uid"], metadata.get("generation") or metadata["resourceVersion"], metadata.get("labels")
