"""The local counterpart of the members' Secrets."""

import os
import shutil
import ssl
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from shardwright.protocol.control import GATEWAY
from shardwright.runtime.tls import OPERATOR, WORKER, operator_client_context
from shardwright_operator.certificates import SigningKeys, issue, read_lifetime

_SHORTEST_LIFETIME = 8


class CertificateFolder:
    """A temporary folder with each role's certificate, which only this user can read. The seeds stay in memory."""

    def __init__(self, cluster_uid: str, environment: Mapping[str, str]) -> None:
        self._uid = cluster_uid
        self._lifetime = read_lifetime(environment, _SHORTEST_LIFETIME)
        self._temporary = tempfile.TemporaryDirectory(prefix="shardwright-")  # with mode 0700
        self._link = Path(self._temporary.name, "current")
        self._publish(SigningKeys.new(time.time(), self._lifetime))

    def path_for(self, role: str) -> Path:
        return self._link / role

    def operator_context(self) -> ssl.SSLContext:
        """Return the operator's TLS context, after renewing what is due and restoring what a cleaner of /tmp took."""
        keys = self._keys.renewed_if_due(time.time(), self._lifetime, time.monotonic() - self._published_at)
        if keys != self._keys or not all(path.exists() for path in self._files):
            self._publish(keys)
        return self._context

    def _publish(self, keys: SigningKeys) -> None:
        """Write a new folder and swap a link to it, so that all files change at once, as under a kubelet."""
        root = self._link.parent
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} was removed and now belongs to another user")
        folder = Path(tempfile.mkdtemp(dir=root))
        files = []
        for role in (OPERATOR, GATEWAY, WORKER):
            (folder / role).mkdir(mode=0o700)
            for name, text in issue(self._uid, role, keys).items():
                path = folder / role / name
                path.touch(mode=0o600)
                path.write_text(text)
                files.append(path)

        previous = self._link.resolve().name  # it stays, since a member may be reading it
        new_link = folder.with_suffix(".link")
        new_link.symlink_to(folder)
        new_link.replace(self._link)
        for old in root.iterdir():
            if old.name not in (previous, folder.name, self._link.name):
                shutil.rmtree(old, ignore_errors=True)
        self._keys = keys
        self._published_at = time.monotonic()
        self._files = files
        self._context = operator_client_context(folder / OPERATOR)

    def close(self) -> None:
        self._temporary.cleanup()
