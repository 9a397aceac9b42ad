"""Certificates on Kubernetes. The operator reads one Secret, its own, and only writes those of members."""

import asyncio
import logging
import ssl
import time
from base64 import b64decode, b64encode
from http import HTTPStatus

from shardwright.errors import ShardwrightError
from shardwright.protocol.control import GATEWAY
from shardwright.records import Json
from shardwright.runtime.tls import WORKER
from shardwright_operator.certificates import SEED_BYTES, SigningKeys, issue, operator_context
from shardwright_operator.kube.client.api import SECRETS, KubeApi, KubeApiError
from shardwright_operator.kube.specs import objects
from shardwright_operator.kube.specs.templates import ChartSettings

log = logging.getLogger(__name__)
_SEEDS = ("previous", "current", "next")
# Secrets are not watched, so these are how soon a deleted one is back.
_OWN_SECONDS = 60
_MEMBERS_SECONDS, _HURRIED_SECONDS = 600, 20


class KeysError(ShardwrightError):
    reason = "KeysUnavailable"


class KeyStore:
    """One for all InferenceClusters. Each change is one write that fails if another came first, so replicas agree."""

    def __init__(self, api: KubeApi, settings: ChartSettings) -> None:
        self._api, self._lifetime = api, settings.certificate_seconds
        namespace, _, self._name = settings.keys_secret.rpartition("/")
        self._namespace = namespace or api.namespace
        self._keys: SigningKeys | None = None
        self._since = self._asked = self._read = self._failed = float("-inf")
        self._lock = asyncio.Lock()

    async def current(self) -> SigningKeys:
        async with self._lock:
            now = time.monotonic()
            if now - self._asked > _MEMBERS_SECONDS:  # nothing was handed out meanwhile, or another replica led
                self._since = now
            self._asked, keys = now, self._keys
            if keys and now - self._failed < _HURRIED_SECONDS:
                return keys
            if keys and now - self._read < _OWN_SECONDS and self._kept_up(keys) == keys:
                return keys
            try:
                return await self._agree()
            except ShardwrightError as error:
                trouble = f"cannot keep the operator's keys in the Secret {self._namespace}/{self._name}: {error}"
                if not self._keys:
                    raise KeysError(trouble) from None
                log.warning("%s", trouble)
                self._failed = time.monotonic()
                return self._keys

    def _kept_up(self, keys: SigningKeys) -> SigningKeys:
        in_use = time.monotonic() - self._since if keys == self._keys else 0
        return keys.kept_up(time.time(), self._lifetime, in_use)

    async def _agree(self, tries: int = 3) -> SigningKeys:
        secret = await self._api.get(SECRETS, self._namespace, self._name)
        stored = _keys_in(secret) if secret else None
        if secret and not (stored or self._keys):
            raise ShardwrightError("it is damaged; restore it, or delete it to have new keys made")
        keys = self._kept_up(stored or self._keys or SigningKeys.new(time.time(), self._lifetime))
        try:
            if not secret:
                await self._api.create(SECRETS, objects.keys_secret(self._namespace, self._name, _data_of(keys)))
            elif keys != stored:
                await self._api.replace(SECRETS, secret | {"data": _data_of(keys)})
        except KubeApiError as error:
            if error.status == HTTPStatus.CONFLICT and tries > 1:
                return await self._agree(tries - 1)
            if not stored:
                raise
            log.warning("cannot renew the keys in the Secret %s/%s: %s", self._namespace, self._name, error)
            keys, self._failed = stored, time.monotonic()
        if not self._keys or keys.seeds != self._keys.seeds:
            self._since = time.monotonic()
            log.info("certificates are valid until %s", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(keys.expires)))
        self._keys, self._read = keys, time.monotonic()
        return keys


def _data_of(keys: SigningKeys) -> dict[str, str]:
    data = dict(zip(_SEEDS, keys.seeds, strict=True)) | {
        "renewed": b"%d" % keys.renewed,
        "expires": b"%d" % keys.expires,
    }
    return {name: b64encode(value).decode() for name, value in data.items()}


def _keys_in(secret: Json) -> SigningKeys | None:
    try:
        data = {name: b64decode(value) for name, value in secret["data"].items()}
        keys = SigningKeys(tuple(data[name] for name in _SEEDS), int(data["renewed"]), int(data["expires"]))
    except (KeyError, ValueError):
        return None
    return keys if all(len(seed) == SEED_BYTES for seed in keys.seeds) and 0 < keys.expires < 2**37 else None


class Identities:
    """Those of one InferenceCluster: its members' Secrets, and the operator's own certificate."""

    def __init__(self, api: KubeApi, store: KeyStore) -> None:
        self.context: ssl.SSLContext | None = None
        self.refusal: KubeApiError | None = None  # of the last try to write the Secrets
        self._api, self._store = api, store
        self._keys: SigningKeys | None = None
        self._written = float("-inf")

    async def keep_up(self, metadata: Json, is_awaited: bool) -> None:
        """`is_awaited`: a pod may be waiting for its Secret. Raises KeysError."""
        keys, uid = await self._store.current(), metadata["uid"]
        if keys != self._keys:
            self._keys, self.context, self._written = keys, operator_context(uid, keys), float("-inf")
        if time.monotonic() - self._written < (_HURRIED_SECONDS if is_awaited or self.refusal else _MEMBERS_SECONDS):
            return
        refusal = None
        for role in (GATEWAY, WORKER):
            try:
                await self._write(objects.member_secret(metadata, role, issue(uid, role, keys)))
            except KubeApiError as error:
                refusal = error
        self.refusal, self._written = refusal, time.monotonic()

    async def _write(self, secret: Json) -> None:
        # Not by a patch, whose answer would make the right to patch a right to read.
        try:
            await self._api.replace(SECRETS, secret)
        except KubeApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            await self._api.create(SECRETS, secret)
