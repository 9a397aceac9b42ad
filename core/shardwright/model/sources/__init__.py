"""Reading byte ranges of a model's files: from a folder, a Hugging Face hub or a web server."""

from pathlib import Path

from shardwright.control import VOLUME_PATH
from shardwright.model.sources.base import Chunks, MissingFileError, Source
from shardwright.model.sources.folder import Folder
from shardwright.model.sources.remote import Hub, Web
from shardwright.plan import ModelRef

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
