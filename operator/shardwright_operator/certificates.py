"""Each InferenceCluster's authority, and the certificates from it.

All of it is derived from three secret seeds and the InferenceCluster's uid, so the operator stores nothing else, never
reads a member's Secret, and gives the same bytes whenever it is asked. The middle seed signs, and members trust all
three. A renewal shifts them by one, so members that have its files and members that are late accept each other.
"""

import hmac
import secrets
import ssl
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from shardwright.errors import ShardwrightError
from shardwright.runtime.tls import AUTHORITY, CERTIFICATE, KEY, OPERATOR, PROBE_KEYS, WORKER, calling_members

LIFETIME_VARIABLE = "SHARDWRIGHT_CERTIFICATE_SECONDS"
LIFETIME = 365 * 86400
SEED_BYTES = 32
_LONGEST_LIFETIME = 100 * LIFETIME
_SETTLING_SECONDS = 600  # far longer than a kubelet takes to update a mounted Secret
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)  # home machines boot with wrong clocks


def read_lifetime(environment: Mapping[str, str], least: int) -> int:
    text = environment.get(LIFETIME_VARIABLE, "").strip() or str(LIFETIME)
    if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= _LONGEST_LIFETIME):
        raise ShardwrightError(
            f"{LIFETIME_VARIABLE} is {text[:40]!r}; give a whole number of seconds from {least} to {_LONGEST_LIFETIME}"
        )
    return int(text)


@dataclass(frozen=True)
class SigningKeys:
    seeds: tuple[bytes, ...] = field(repr=False)  # the previous, the current and the next
    renewed: int  # Unix time
    expires: int

    @classmethod
    def new(cls, now: float, lifetime: int) -> "SigningKeys":
        return cls(tuple(secrets.token_bytes(SEED_BYTES) for _ in range(3)), int(now), int(now) + lifetime)

    def kept_up(self, now: float, lifetime: int, in_use_seconds: float) -> "SigningKeys":
        """Renewed after a quarter of their lifetime, but not before members have had the time to get these ones."""
        if now - self.renewed >= lifetime / 4 and in_use_seconds >= min(lifetime / 4, _SETTLING_SECONDS):
            return SigningKeys((*self.seeds[1:], secrets.token_bytes(SEED_BYTES)), int(now), int(now) + lifetime)
        if self.expires - now < lifetime / 2:  # the operator was away, and new dates need not wait
            return replace(self, expires=int(now) + lifetime)
        return self


class _Party:
    def __init__(self, seed: bytes, cluster_uid: str, role: str) -> None:
        self.key = Ed25519PrivateKey.from_private_bytes(_derive(seed, cluster_uid, role))
        self.id = x509.SubjectKeyIdentifier.from_public_key(self.key.public_key())
        words = {NameOID.ORGANIZATION_NAME: cluster_uid, NameOID.COMMON_NAME: f"{role} {self.id.digest.hex()[:8]}"}
        self.name = x509.Name([x509.NameAttribute(kind, word) for kind, word in words.items()])

    def certify(self, subject: "_Party", expires: int, *extensions: x509.ExtensionType) -> str:
        is_authority = subject is self
        serial = int.from_bytes(subject.id.digest[:8] + expires.to_bytes(8))
        until = datetime.fromtimestamp(expires, UTC)
        draft = x509.CertificateBuilder(self.name, subject.name, subject.key.public_key(), serial, _NOT_BEFORE, until)
        usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
        for extension in (x509.BasicConstraints(is_authority, 0 if is_authority else None), usage):
            draft = draft.add_extension(extension, critical=True)
        for other in (subject.id, x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self.id), *extensions):
            draft = draft.add_extension(other, critical=False)
        return draft.sign(self.key, None).public_bytes(Encoding.PEM).decode()


def _derive(seed: bytes, cluster_uid: str, purpose: str) -> bytes:
    return hmac.digest(seed, f"{purpose}/{cluster_uid}".encode(), "sha256")


def issue(cluster_uid: str, role: str = WORKER, keys: SigningKeys | None = None) -> dict[str, str]:
    """What the holders of a role get, by file name. Without `keys`, from an authority that is then forgotten."""
    keys = keys or SigningKeys.new(time.time(), LIFETIME)
    authorities = [_Party(seed, cluster_uid, "authority") for seed in keys.seeds]
    holder = _Party(keys.seeds[1], cluster_uid, role)
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *[ExtendedKeyUsageOID.SERVER_AUTH] * (role != OPERATOR)]
    extensions = x509.SubjectAlternativeName([x509.DNSName(role)]), x509.ExtendedKeyUsage(uses)
    return {
        AUTHORITY: "".join(authority.certify(authority, keys.expires) for authority in authorities),
        CERTIFICATE: authorities[1].certify(holder, keys.expires, *extensions),
        KEY: holder.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        PROBE_KEYS: "\n".join(_derive(seed, cluster_uid, "probes").hex() for seed in keys.seeds[1::-1]),
    }


def operator_context(cluster_uid: str, keys: SigningKeys) -> ssl.SSLContext:
    with tempfile.TemporaryDirectory() as name:  # ssl reads a key only from a file
        for file, text in issue(cluster_uid, OPERATOR, keys).items():
            Path(name, file).write_text(text)
        return calling_members(Path(name))
