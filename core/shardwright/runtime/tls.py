"""The SSL contexts for mutual TLS.

Both ends must hold a certificate from their InferenceCluster's own authority, which names their role.
"""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The files in a folder of credentials.
AUTHORITY = "ca.crt"
CERTIFICATE = "tls.crt"
KEY = "tls.key"
PROBE_KEYS = "probes.key"

# The roles that a certificate can name. The third is control.GATEWAY.
OPERATOR = "operator"
WORKER = "worker"


class _WorkerClientContext(ssl.SSLContext):
    """A client context that expects a worker at any address. Addresses change, and a Hello names the worker meant."""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = WORKER
        return super().wrap_socket(*arguments, **options)

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = WORKER
        return super().wrap_bio(*arguments, **options)


def _load(context: ssl.SSLContext, folder: Path) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    if context.protocol is ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    context.load_verify_locations(folder / AUTHORITY)
    context.load_cert_chain(folder / CERTIFICATE, folder / KEY)
    return context


def operator_client_context(folder: Path) -> ssl.SSLContext:
    """Return the operator's client context. The operator passes the role that it expects as the server's host name."""
    return _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), folder)


def role_of(peer: ssl.SSLObject) -> str | None:
    """Return the role that the peer's certificate names."""
    names: Any = (peer.getpeercert() or {}).get("subjectAltName", ())
    return next((name for kind, name in names if kind == "DNS"), None)


@dataclass(frozen=True)
class _LoadedCredentials:
    """One version of a member's credentials, ready for use."""

    version: tuple[Path, int]  # the real folder, and when its certificate was written
    server: ssl.SSLContext
    client: ssl.SSLContext
    probe_keys: tuple[bytes, bytes]


class Credentials:
    """A member's certificate and keys, from a folder.

    The files are read again when they change. If that fails, the last good ones stay in use.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: _LoadedCredentials | None = None

    def context(self, server: bool) -> ssl.SSLContext:
        """Return the current context, or raise OSError. Call it for each link, so that new files need no restart."""
        return self._current().server if server else self._current().client

    def probe_keys(self) -> tuple[bytes, bytes]:
        """Return the newest probe key and the one before, which members with late files still use. Raises OSError."""
        return self._current().probe_keys

    def _current(self) -> _LoadedCredentials:
        loaded = self._loaded
        try:
            # A kubelet swaps a link to a whole new folder, so files behind it always belong together.
            folder = (self.folder / CERTIFICATE).resolve().parent
            version = folder, (folder / CERTIFICATE).stat().st_mtime_ns
            if not loaded or loaded.version != version:
                newest_key, previous_key = map(bytes.fromhex, (folder / PROBE_KEYS).read_text().split())
                if loaded:
                    # The key that was in use here differs from the file's previous one if the operator lost its keys.
                    previous_key = next(key for key in (*loaded.probe_keys, previous_key) if key != newest_key)
                server = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), folder)
                client = _load(_WorkerClientContext(ssl.PROTOCOL_TLS_CLIENT), folder)
                loaded = _LoadedCredentials(version, server, client, (newest_key, previous_key))
                self._loaded = loaded
        except (OSError, ValueError) as error:
            if not loaded:
                raise OSError(f"cannot use the certificates in {self.folder}: {error}") from None
        return loaded
