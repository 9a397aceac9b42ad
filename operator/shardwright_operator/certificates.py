"""Each InferenceCluster's certificate authority, and the certificates that it issues.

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
from shardwright.runtime.tls import AUTHORITY, CERTIFICATE, KEY, OPERATOR, PROBE_KEYS, WORKER, operator_client_context

LIFETIME_VARIABLE = "SHARDWRIGHT_CERTIFICATE_SECONDS"
LIFETIME = 365 * 86400
SEED_BYTES = 32
_LONGEST_LIFETIME = 100 * LIFETIME
_PROPAGATION_SECONDS = 600  # far longer than a kubelet takes to update a mounted Secret
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)  # home machines boot with wrong clocks


def read_lifetime(environment: Mapping[str, str], shortest: int) -> int:
    """Read the certificates' lifetime, in seconds, from the environment."""
    text = environment.get(LIFETIME_VARIABLE, "").strip() or str(LIFETIME)
    if not (text.isdecimal() and len(text) < 20 and shortest <= int(text) <= _LONGEST_LIFETIME):
        raise ShardwrightError(
            f"{LIFETIME_VARIABLE} is {text[:40]!r}; give a whole number of seconds "
            f"from {shortest} to {_LONGEST_LIFETIME}"
        )
    return int(text)


@dataclass(frozen=True)
class SigningKeys:
    """The secret seeds that every key is derived from, with the dates of the certificates that they sign."""

    seeds: tuple[bytes, ...] = field(repr=False)  # the previous, the current and the next
    renewed: int  # Unix time
    expires: int

    @classmethod
    def new(cls, now: float, lifetime: int) -> "SigningKeys":
        return cls(tuple(secrets.token_bytes(SEED_BYTES) for _ in range(3)), int(now), int(now) + lifetime)

    def renewed_if_due(self, now: float, lifetime: int, in_use_seconds: float) -> "SigningKeys":
        """Rotate the seeds after a quarter of the lifetime, but not before members have had time to get them."""
        if now - self.renewed >= lifetime / 4 and in_use_seconds >= min(lifetime / 4, _PROPAGATION_SECONDS):
            return SigningKeys((*self.seeds[1:], secrets.token_bytes(SEED_BYTES)), int(now), int(now) + lifetime)
        if self.expires - now < lifetime / 2:  # the operator was away, and new dates need not wait
            return replace(self, expires=int(now) + lifetime)
        return self


class _KeyPair:
    """The key and the distinguished name of one role, or of an authority, in one InferenceCluster."""

    def __init__(self, seed: bytes, cluster_uid: str, role: str) -> None:
        self.key = Ed25519PrivateKey.from_private_bytes(_derive(seed, cluster_uid, role))
        self.id = x509.SubjectKeyIdentifier.from_public_key(self.key.public_key())
        self.name = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATION_NAME, cluster_uid),
                x509.NameAttribute(NameOID.COMMON_NAME, f"{role} {self.id.digest.hex()[:8]}"),
            ]
        )

    def certify(self, subject: "_KeyPair", expires: int, *extensions: x509.ExtensionType) -> str:
        """Sign a certificate for `subject`, and return it as PEM. One that it signs for itself is an authority's."""
        is_authority = subject is self
        builder = x509.CertificateBuilder(
            issuer_name=self.name,
            subject_name=subject.name,
            public_key=subject.key.public_key(),
            serial_number=int.from_bytes(subject.id.digest[:8] + expires.to_bytes(8)),
            not_valid_before=_NOT_BEFORE,
            not_valid_after=datetime.fromtimestamp(expires, UTC),
        )
        constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
        usage = x509.KeyUsage(
            digital_signature=not is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=is_authority,
            crl_sign=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = builder.add_extension(constraints, critical=True).add_extension(usage, critical=True)
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self.id)
        for extension in (subject.id, issuer_id, *extensions):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self.key, None).public_bytes(Encoding.PEM).decode()


def _derive(seed: bytes, cluster_uid: str, purpose: str) -> bytes:
    return hmac.digest(seed, f"{purpose}/{cluster_uid}".encode(), "sha256")


def issue(cluster_uid: str, role: str = WORKER, keys: SigningKeys | None = None) -> dict[str, str]:
    """Return a role's files by name. Without `keys`, they come from an authority that is then forgotten."""
    keys = keys or SigningKeys.new(time.time(), LIFETIME)
    previous_seed, current_seed, _ = keys.seeds
    authorities = [_KeyPair(seed, cluster_uid, "authority") for seed in keys.seeds]
    _, signer, _ = authorities
    subject = _KeyPair(current_seed, cluster_uid, role)
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
    if role != OPERATOR:  # which only calls
        uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
    extensions = x509.SubjectAlternativeName([x509.DNSName(role)]), x509.ExtendedKeyUsage(uses)
    return {
        AUTHORITY: "".join(authority.certify(authority, keys.expires) for authority in authorities),
        CERTIFICATE: signer.certify(subject, keys.expires, *extensions),
        KEY: subject.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        PROBE_KEYS: "\n".join(_derive(seed, cluster_uid, "probes").hex() for seed in (current_seed, previous_seed)),
    }


def operator_context(cluster_uid: str, keys: SigningKeys) -> ssl.SSLContext:
    """Build the TLS context with which the operator calls an InferenceCluster's members."""
    with tempfile.TemporaryDirectory() as name:  # ssl reads a key only from a file
        for file, text in issue(cluster_uid, OPERATOR, keys).items():
            Path(name, file).write_text(text)
        return operator_client_context(Path(name))
