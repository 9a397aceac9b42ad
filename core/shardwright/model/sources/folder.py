"""A source on a disk that is mounted here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shardwright.errors import ModelError
from shardwright.model.sources.base import Chunks, MissingFileError, Source, split_path
from shardwright.quantity import MIB


class Folder(Source):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, None if os.path.isdir(path) else split_path(str(path))[1])
        self._path = path.parent if self.file else path
        if self.file and not os.path.isdir(self._path):
            raise ModelError(f"{name} is not in a folder that can be read; check spec.model.source")
        if not os.path.isdir(self._path):
            raise ModelError(
                f"{name} is not a folder that can be read; name the folder that holds config.json, or a .gguf file"
            )

    @contextmanager
    def _open(self, file: str) -> Iterator[BinaryIO]:
        try:
            with (self._path / file).open("rb") as handle:
                yield handle
        except FileNotFoundError:
            raise MissingFileError(f"{self.name} has no {file}") from None
        except OSError as error:
            raise ModelError(f"cannot read {file} of {self.name}: {error.strerror} (as user {os.getuid()})") from None

    def size(self, file: str) -> int:
        with self._open(file) as handle:
            return os.fstat(handle.fileno()).st_size

    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        with self._open(file) as handle:
            end = min(end, os.fstat(handle.fileno()).st_size)
            handle.seek(min(start, end))
            while chunk := handle.read(min(MIB, end - handle.tell())):
                yield chunk

    def close(self) -> None:
        """Nothing stays open."""
