"""Mutual TLS. Both ends must hold a certificate from their InferenceCluster's own authority, which names their role."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

AUTHORITY, CERTIFICATE, KEY, PROBE_KEYS = "ca.crt", "tls.crt", "tls.key", "probes.key"
OPERATOR, WORKER = "operator", "worker"  # the third role is control.GATEWAY


class _CallingWorkers(ssl.SSLContext):
    """Expects a worker at any address. Addresses change, and a Hello names the one that is meant."""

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


def calling_members(folder: Path) -> ssl.SSLContext:
    """For the operator, which gives the role that it expects as the host's name."""
    return _load(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), folder)


def role_of(peer: ssl.SSLObject) -> str | None:
    names: Any = (peer.getpeercert() or {}).get("subjectAltName", ())
    return next((name for kind, name in names if kind == "DNS"), None)


@dataclass(frozen=True)
class _Loaded:
    version: object
    server: ssl.SSLContext
    client: ssl.SSLContext
    probe_keys: tuple[bytes, bytes]


class Credentials:
    """A member's files. They are read again when they change, and if that fails the last good ones stay in use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: _Loaded | None = None

    def context(self, server: bool) -> ssl.SSLContext:
        """Ask for each link, so that new files need no restart. Raises OSError."""
        return self._current().server if server else self._current().client

    def probe_keys(self) -> tuple[bytes, bytes]:
        """The newest, and the one that members whose files are late still have. Raises OSError."""
        return self._current().probe_keys

    def _current(self) -> _Loaded:
        loaded = self._loaded
        try:
            # A kubelet swaps a link to a whole new folder, so files behind it always belong together.
            folder = (self.folder / CERTIFICATE).resolve().parent
            version = folder, (folder / CERTIFICATE).stat().st_mtime_ns
            if not loaded or loaded.version != version:
                newest, before = map(bytes.fromhex, (folder / PROBE_KEYS).read_text().split())
                if loaded:  # which differs from the file's if the operator has lost its keys
                    before = next(key for key in (*loaded.probe_keys, before) if key != newest)
                server = _load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), folder)
                client = _load(_CallingWorkers(ssl.PROTOCOL_TLS_CLIENT), folder)
                loaded = self._loaded = _Loaded(version, server, client, (newest, before))
        except (OSError, ValueError) as error:
            if not loaded:
                raise OSError(f"cannot use the certificates in {self.folder}: {error}") from None
        return loaded
