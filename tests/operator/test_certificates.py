"""Renewal over simulated years, judged by real handshakes. tests/e2e does the same writes on an API server."""

import asyncio
import copy
import random
import ssl
import time
from base64 import b64decode
from contextlib import suppress
from itertools import permutations

import pytest
from cryptography import x509

from shardwright.errors import ShardwrightError
from shardwright.runtime.tls import Credentials
from shardwright_operator.certificates import (
    LIFETIME,
    LIFETIME_VARIABLE,
    SigningKeys,
    issue,
    operator_context,
    read_lifetime,
)
from shardwright_operator.kube import certificate_store
from shardwright_operator.kube.certificate_store import Identities, KeysError, KeyStore
from shardwright_operator.kube.client.api import KubeApiError
from shardwright_operator.kube.specs.templates import ChartSettings, secret_name

DAY = 86400
METADATA = {"name": "test", "namespace": "models", "uid": "uid"}
OWN = ("system", "keys")


class Killed(BaseException):
    pass


class Secrets:
    """A fake API server that holds Secrets. It is also the operator's clock."""

    def __init__(self):
        self.stored, self.calls, self.now = {}, [], time.time()
        self.lives = None  # how many more steps the operator takes before it is killed
        self.refuses = False
        self.strftime, self.gmtime = time.strftime, time.gmtime

    def time(self):
        return self.now

    monotonic = time

    async def _step(self):
        await asyncio.sleep(0)
        if self.lives is not None:
            self.lives -= 1
            if self.lives < 0:
                raise Killed

    async def get(self, _, *key):
        assert key == OWN, "the operator may read no other"
        self.calls.append("get")
        found = copy.deepcopy(self.stored.get(key))
        await self._step()
        return found

    async def create(self, _, body):
        await self._write(body, is_new=True)

    async def replace(self, _, body):
        await self._write(body, is_new=False)

    async def _write(self, body, is_new):
        await self._step()
        self.calls.append("write")
        metadata = body["metadata"]
        before = self.stored.get(key := (metadata["namespace"], metadata["name"]))
        if self.refuses:
            raise KubeApiError("forbidden", 403)
        if not (before or is_new):
            raise KubeApiError("not found", 404)
        if before and (is_new or metadata.get("resourceVersion") not in (None, before["metadata"]["resourceVersion"])):
            raise KubeApiError("conflict", 409)
        self.stored[key] = body | {"metadata": metadata | {"resourceVersion": len(self.calls)}}
        await self._step()

    def files(self, role):
        data = self.stored["models", secret_name("test", "uid", role)]["data"]
        return {name: b64decode(value).decode() for name, value in data.items()}

    def key_store(self, lifetime):
        return KeyStore(self, ChartSettings("image", keys_secret="/".join(OWN), certificate_seconds=lifetime))

    def operator(self, lifetime=LIFETIME):
        return Identities(self, self.key_store(lifetime))

    def reconcile(self, operator, after=0, is_awaited=False):
        self.now += after
        asyncio.run(operator.reconcile(METADATA, is_awaited))


@pytest.fixture
def secrets(monkeypatch):
    made = Secrets()
    monkeypatch.setattr(certificate_store, "time", made)
    return made


@pytest.fixture
def mount(tmp_path_factory):
    def credentials(files):
        folder = tmp_path_factory.mktemp("keys")
        for name, text in files.items():
            (folder / name).write_text(text)
        return Credentials(folder)

    return credentials


def handshake(client, server, expected="worker"):
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there, server_hostname=expected), server.wrap_bio(there, back, server_side=True)
    for end in ends:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    for end in ends:
        end.do_handshake()


def expiry(files):
    return x509.load_pem_x509_certificate(files["tls.crt"].encode()).not_valid_after_utc.timestamp()


@pytest.mark.parametrize("seed", range(2))
def test_members_accept_each_other_whenever_the_operator_is_killed_or_away(secrets, mount, seed):
    rng, operator = random.Random(seed), secrets.operator()
    secrets.reconcile(operator)
    history = [(secrets.now, secrets.files("gateway"), secrets.files("worker"))]
    for _ in range(120):
        # A step is a reconcile. The long ones are times without an operator, or with its clock put forward.
        step = rng.choice([1, 30, 300, 590, 590, 590, 100 * DAY])
        secrets.lives = rng.choice([*[None] * 6, rng.randrange(8)])
        try:
            secrets.reconcile(operator, step)
        except Killed:
            operator = secrets.operator()
        else:
            assert expiry(secrets.files("worker")) >= secrets.now + LIFETIME / 2
        now = secrets.files("gateway"), secrets.files("worker")
        if now != history[-1][1:]:
            history.append((secrets.now, *now))
            # Kubelets may be two minutes late.
            first = max((index for index, (at, *_) in enumerate(history) if at < secrets.now - 120), default=0)
            mounted = [(mount(gateway), mount(worker)) for _, gateway, worker in history[first:]]
            for (gateway, worker), (_, other) in permutations(mounted, 2):
                handshake(gateway.context(False), other.context(True))
                handshake(worker.context(False), other.context(True))
                assert set(gateway.probe_keys()) & set(other.probe_keys())
                if operator.context:
                    handshake(operator.context, other.context(True))
    assert len({worker["tls.key"] for _, _, worker in history}) >= 4


def test_two_operators_that_start_and_renew_at_once_agree(secrets):
    async def both():
        return await asyncio.gather(*(store.current() for store in stores))

    stores, seen = [secrets.key_store(600) for _ in "ab"], set()
    for _ in range(8):
        first, second = asyncio.run(both())
        assert first == second
        seen.add(first)
        secrets.now += 100
    assert len(seen) == 4


def test_reconciles_cost_no_requests_and_deleted_secrets_come_back_the_same(secrets):
    operator = secrets.operator()
    secrets.reconcile(operator)
    before, secrets.calls = {key: secret["data"] for key, secret in secrets.stored.items()}, []
    for _ in range(50):
        secrets.reconcile(operator, 1)
    assert secrets.calls == []

    secrets.stored.clear()
    secrets.reconcile(operator, 20, is_awaited=True)
    assert {key: secret["data"] for key, secret in secrets.stored.items()} == before
    secrets.reconcile(secrets.operator())
    assert {key: secret["data"] for key, secret in secrets.stored.items()} == before


def test_keys_that_cannot_be_stored_are_never_handed_out(secrets):
    secrets.refuses = True
    with pytest.raises(KeysError, match="in the Secret system/keys: forbidden"):
        secrets.reconcile(operator := secrets.operator(600))
    secrets.refuses = False
    secrets.reconcile(operator)
    context, secrets.refuses = operator.context, True
    secrets.reconcile(operator, 200)
    assert operator.context is context

    secrets.stored[OWN]["data"]["current"] = "c2hvcnQ="
    with pytest.raises(KeysError, match="it is damaged; restore it, or delete it"):
        secrets.reconcile(secrets.operator())
    secrets.refuses = False
    secrets.reconcile(operator, 60)
    secrets.reconcile(secrets.operator())


def test_roles_clusters_and_dates_are_checked(mount):
    keys = SigningKeys.new(time.time(), LIFETIME)
    worker, gateway, operator = (mount(issue("uid", role, keys)) for role in ("worker", "gateway", "operator"))
    handshake(gateway.context(False), worker.context(True))
    handshake(operator_context("uid", keys), gateway.context(True), "gateway")
    expired = SigningKeys(keys.seeds, 0, int(time.time()) - 1)
    for caller, callee, cause in [
        (worker.context(False), gateway, "not valid for 'worker'"),
        (operator_context("uid", keys), gateway, "not valid for 'worker'"),
        (worker.context(False), operator, "certificate purpose"),
        (worker.context(False), mount(issue("other", "worker", keys)), "self.signed"),
        (worker.context(False), mount(issue("uid", "worker", expired)), "expired"),
    ]:
        with pytest.raises(ssl.SSLCertVerificationError, match=cause):
            handshake(caller, callee.context(True))


def test_probes_go_on_when_the_operator_has_lost_its_keys(mount):
    early, late = mount(files := issue("uid")), mount(files)
    early.probe_keys()
    early.folder = mount(issue("uid")).folder
    assert early.probe_keys()[0] not in late.probe_keys()
    assert early.probe_keys()[1] == late.probe_keys()[0]


@pytest.mark.parametrize("text", ["599", "1y", "-1", "3.1536e+07", "9" * 30])
def test_a_wrong_lifetime_is_refused(text):
    assert read_lifetime({LIFETIME_VARIABLE: "600\r\n"}, 600) == 600
    with pytest.raises(ShardwrightError, match="give a whole number of seconds from 600"):
        read_lifetime({LIFETIME_VARIABLE: text}, 600)
