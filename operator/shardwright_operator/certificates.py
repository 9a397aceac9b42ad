"""Making the certificate that an InferenceCluster's members show each other."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from shardwright.tls import AUTHORITY, CERTIFICATE, KEY

# Nothing renews it, and home machines boot with wrong clocks.
_VALID = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def issue(cluster_uid: str) -> dict[str, str]:
    """By file name. The authority signs this one certificate, and its key is thrown away."""
    authority, member = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())

    def name(key: ec.EllipticCurvePrivateKey) -> x509.Name:
        role = "authority" if key is authority else "member"
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{role} of {cluster_uid}")])

    def certificate(key: ec.EllipticCurvePrivateKey) -> str:
        draft = x509.CertificateBuilder(
            name(authority), name(key), key.public_key(), x509.random_serial_number(), *_VALID
        ).add_extension(x509.BasicConstraints(key is authority, None), critical=True)
        return draft.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM).decode()

    secret = member.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    return {AUTHORITY: certificate(authority), CERTIFICATE: certificate(member), KEY: secret}
