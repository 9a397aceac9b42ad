"""Reading byte ranges of a model's files: from a folder, a Hugging Face hub or a web server."""

from pathlib import Path

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import VOLUME_PATH
from shardwright.sources.base import Chunks, MissingFileError, Source
from shardwright.sources.local import Folder
from shardwright.sources.remote import Hub, Web

__all__ = ["Chunks", "MissingFileError", "Source", "open_source"]


def open_source(ref: ModelRef) -> Source:
    scheme, _, rest = ref.source.partition("://")
    if scheme == "hf":
        return Hub(ref)
    if scheme == "https":
        return Web(ref)
    if scheme == "pvc":
        return Folder(ref.source, Path(VOLUME_PATH, rest.partition("/")[2].lstrip("/")))
    return Folder(ref.source, Path(rest))
