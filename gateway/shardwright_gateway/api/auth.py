"""API keys: reading them, and refusing each request that has none of them."""

import codecs
import hashlib
import hmac
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from shardwright.quantity import MIB, format_bytes
from shardwright_gateway.errors import ApiError

log = logging.getLogger(__name__)
KEY_HEADERS = ("authorization", "api-key", "x-api-key")
MAX_FILE_BYTES = MIB
_FRESH_SECONDS = 1


def is_open(path: str) -> bool:
    return path in ("/", "/health", "/metrics") or path.startswith("/static/")


def read_keys(path: str) -> tuple[list[str], str]:
    """Those of a file, or of a folder's files, and what stood in the way of any others."""
    keys, problem, files = list[str](), "", [path]
    # Kubernetes changes a whole Secret at once by moving this link, and only then mends the links beside it.
    with suppress(OSError):
        folder = os.path.realpath(data) if os.path.islink(data := os.path.join(path, "..data")) else path
        names = [name for name in sorted(os.listdir(folder)) if folder != path or not _is_an_editor_s(name)]
        files = [file for name in names if not os.path.isdir(file := os.path.join(folder, name))]
    for file in files:
        try:
            keys += [key for line in _read_text(file).splitlines() if (key := line.strip()) and key[0] != "#"]
        except UnicodeError:
            problem = f"{file} is not UTF-8 text"
        except (OSError, ValueError) as error:
            problem = f"cannot read {file}: {getattr(error, 'strerror', error)}"
    return keys, problem or ("" if keys else f"{path} holds no key")


def _is_an_editor_s(name: str) -> bool:
    """Its copy would keep a key alive that was just taken out."""
    return name.startswith((".", "#")) or name.endswith("~")


def _read_text(file: str) -> str:
    if os.path.exists(file) and not os.path.isfile(file):  # a pipe could be read only once, or never end
        raise ValueError("it is not a plain file")
    with open(file, "rb") as handle:
        data = handle.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
    return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")


class KeyGuard:
    """Goes around the whole app, so that a new route is guarded, and no body is read before the key is known."""

    def __init__(self, app: ASGIApp, path: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._app, self._path, self._clock = app, path, clock
        self._digests: list[bytes] = []
        self._read_at, self._problem = 0.0, ""
        self._refresh()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if is_open(scope["path"]) else self._refusal(scope)
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        self._refresh()
        if not self._digests:
            message = "the gateway can read no API key, so it lets nobody in; check spec.apiKeySecretRef, and its log"
            return ApiError(503, message, code="no_api_keys", retry_after=5)
        headers, matches = dict(scope["headers"]), 0
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", *(headers.get(n.encode()) for n in KEY_HEADERS[1:])]
        # Digests are of one length and all are compared, so the time says nothing of any key.
        for digest in [hashlib.sha256(key.strip()).digest() for key in offered if key]:
            matches += sum(hmac.compare_digest(digest, known) for known in self._digests)
        if matches:
            return None
        what = "the API key is not valid" if any(offered) else "this model needs an API key"
        return ApiError(401, f"{what}; send one of its keys as Authorization: Bearer KEY", code="invalid_api_key")

    def _refresh(self) -> None:
        if self._digests and self._clock() - self._read_at < _FRESH_SECONDS:
            return
        keys, problem = read_keys(self._path)
        if problem:  # perhaps only because the files were being replaced
            keys, problem = read_keys(self._path)
        if problem and problem != self._problem:
            log.warning("API keys: %s%s", problem, "" if keys else "; every request is refused")
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._read_at, self._problem = self._clock(), problem
