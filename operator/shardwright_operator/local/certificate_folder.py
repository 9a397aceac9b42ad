"""Certificates in local mode: the keys stay in memory, and each role's files are where only this user can read them."""

import os
import shutil
import ssl
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from shardwright.protocol.control import GATEWAY
from shardwright.runtime.tls import OPERATOR, WORKER, calling_members
from shardwright_operator.certificates import SigningKeys, issue, read_lifetime

_SHORTEST_LIFETIME = 8


class CertificateFolder:
    def __init__(self, cluster_uid: str, environment: Mapping[str, str]) -> None:
        self._uid, self._lifetime = cluster_uid, read_lifetime(environment, _SHORTEST_LIFETIME)
        self._temporary = tempfile.TemporaryDirectory(prefix="shardwright-")  # with mode 0700
        self._link = Path(self._temporary.name, "current")
        self._hand_out(SigningKeys.new(time.time(), self._lifetime))

    def of(self, role: str) -> Path:
        return self._link / role

    def operator_context(self) -> ssl.SSLContext:
        """Also renews what is due, and puts back what a cleaner of temporary files took."""
        keys = self._keys.kept_up(time.time(), self._lifetime, time.monotonic() - self._since)
        if keys != self._keys or not all(path.exists() for path in self._files):
            self._hand_out(keys)
        return self._context

    def _hand_out(self, keys: SigningKeys) -> None:
        """As a kubelet does it: all files change at once."""
        root = self._link.parent
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} was removed and now belongs to another user")
        folder, files = Path(tempfile.mkdtemp(dir=root)), []
        for role in (OPERATOR, GATEWAY, WORKER):
            (folder / role).mkdir(mode=0o700)
            for name, text in issue(self._uid, role, keys).items():
                files.append(folder / role / name)
                files[-1].touch(mode=0o600)
                files[-1].write_text(text)
        former = self._link.resolve().name  # a member may be reading it
        (draft := folder.with_suffix(".link")).symlink_to(folder)
        draft.replace(self._link)
        for old in root.iterdir():
            if old.name not in (former, folder.name, self._link.name):
                shutil.rmtree(old, ignore_errors=True)
        self._keys, self._since, self._files = keys, time.monotonic(), files
        self._context = calling_members(folder / OPERATOR)

    def close(self) -> None:
        self._temporary.cleanup()
