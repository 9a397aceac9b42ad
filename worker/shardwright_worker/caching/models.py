"""The models that a worker's assignment names, each opened once for its loads, its orders and its peers."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace

from shardwright.api.caches import WeightRange, model_digest
from shardwright.api.plan import ModelRef
from shardwright.api.slices import Slice
from shardwright.errors import ModelError, ShardwrightError
from shardwright.model.checkpoint import TEXT_FILES, Checkpoint, open_checkpoint
from shardwright.sources import MissingFileError, ReadContext, Source, open_source
from shardwright.sources.ranges import ByteRange
from shardwright.sources.remote import RemoteSource
from shardwright.sources.waiting import POLL_SECONDS, Poll
from shardwright_worker.loading.conversion import HeldPiece, held_pieces

log = logging.getLogger(__name__)
QUICK_ATTEMPTS = 3  # for readers that retry by themselves, so that a failing source is soon reported
_LONGEST_BACK_OFF = 10.0
_RECHECK_SECONDS = 60.0


class _RetiredError(Exception):
    """The assignment no longer names the model."""


class AssignedModel:
    """One model's headers. Its own thread keeps them in the cache, with the files that only a gateway reads."""

    def __init__(self, ref: ModelRef, new_context: Callable[[], ReadContext], changed: threading.Event) -> None:
        self.ref = ref
        self.digest = model_digest(ref)
        self.checkpoint: Checkpoint | None = None
        self.source: Source | None = None  # the latest, even if it has failed or is still being read
        self.has_tried_opening = False
        self.has_tried_text_files = False
        self.small_files: frozenset[tuple[str, ByteRange]] = frozenset()  # where in the cache all but the weights are
        self._new_context = new_context
        self._changed = changed
        self._opening = threading.Lock()
        self._failure: ShardwrightError | None = None
        self._is_retired = threading.Event()
        self._wake = threading.Event()  # ends the back-off of its thread
        self._slices: dict[Slice, Checkpoint] = {}
        threading.Thread(target=self._keep_small_files, name="model", daemon=True).start()

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, RemoteSource)

    def retire(self) -> None:
        self._is_retired.set()
        self._wake.set()

    def open(self, poll: Poll) -> Checkpoint:
        """Return the checkpoint, or raise the error of this attempt or of one that ended meanwhile."""
        earlier_failure = self._failure
        while not self._opening.acquire(timeout=POLL_SECONDS):
            poll()
        try:
            if self.checkpoint:
                return self.checkpoint
            if self._failure and self._failure is not earlier_failure:
                raise self._failure
            self.checkpoint = self._open(poll)
            self._wake.set()
            return self.checkpoint
        except ShardwrightError as error:
            self._failure = error
            self.has_tried_opening = True
            raise
        finally:
            self.has_tried_opening |= self.checkpoint is not None
            self._opening.release()
            self._changed.set()

    def reading(self, context: ReadContext) -> AbstractContextManager[Source]:
        """Give the source of an open model to one thread."""
        assert self.checkpoint
        return _for_reader(self.checkpoint.source, context)

    def layer_count(self, rank_slice: Slice | None) -> int:
        """Return how many layers a range can have. An MTP layer follows the last, and is never sliced."""
        assert self.checkpoint
        return len(self.checkpoint.layers) + bool(self.checkpoint.mtp and not rank_slice)

    def pieces(self, wanted: WeightRange) -> list[HeldPiece]:
        checkpoint = self.checkpoint
        assert checkpoint
        if not 0 <= wanted.layer_start < wanted.layer_end <= self.layer_count(wanted.slice):
            raise ModelError(
                f"{checkpoint.source.name} has {len(checkpoint.layers)} layers, so it has no layers "
                f"{wanted.layer_start}-{wanted.layer_end}; if its files have changed, set spec.model.revision anew"
            )
        if wanted.slice:
            if wanted.slice not in self._slices:
                self._slices[wanted.slice] = checkpoint.sliced(wanted.slice)
            checkpoint = self._slices[wanted.slice]
        return held_pieces(checkpoint, wanted.layers, wanted.weights)

    def _context(self, poll: Poll | None) -> ReadContext:
        return replace(self._new_context(), poll=poll, attempts=QUICK_ATTEMPTS)

    def _open(self, poll: Poll) -> Checkpoint:
        source = self.source = open_source(self.ref, self._context(None))
        try:
            with _for_reader(source, self._context(poll)) as own:
                checkpoint = replace(open_checkpoint(own), source=source)
                self._note_reads(own)
        except BaseException:
            source.close()
            raise
        weakref.finalize(checkpoint, source.close)  # a load may go on for a while after the model is retired
        return checkpoint

    def _note_reads(self, source: Source) -> None:
        if isinstance(source, RemoteSource):
            self.small_files |= source.ranges_read

    def _stop_if_retired(self) -> None:
        if self._is_retired.is_set():
            raise _RetiredError

    def _keep_small_files(self) -> None:
        delay = 1.0
        with suppress(_RetiredError):
            while True:
                try:
                    self._cache_small_files()
                    return
                except ShardwrightError as error:
                    log.debug("cannot cache the model's headers and tokenizer: %s", error)
                self._wake.wait(delay)
                self._wake.clear()
                self._stop_if_retired()
                delay = min(2 * delay, _LONGEST_BACK_OFF)

    def _cache_small_files(self) -> None:
        """Cache them, and do so again if they vanish, as when the folder is deleted."""
        self.open(self._stop_if_retired)
        try:
            context = self._context(self._stop_if_retired)
            if not (self.is_remote and context.cache.is_on):
                return
            with self.reading(context) as source:
                self._read_text_files(source)
        finally:
            self.has_tried_text_files = True
            self._changed.set()
        while not context.cache.write_failure and not self._is_retired.wait(_RECHECK_SECONDS):
            if any(context.cache.changed_at(key) is None for key, _ in self.small_files):
                with closing(open_source(self.ref, context)) as source:
                    open_checkpoint(source)
                    self._read_text_files(source)

    def _read_text_files(self, source: Source) -> None:
        """Read them through the cache, which also notes those that are missing. A GGUF's header has it all."""
        try:
            for file, limit in () if source.file else TEXT_FILES.items():
                with suppress(MissingFileError):
                    if 0 < (size := source.size(file) or 0) <= limit:
                        for _ in source.stream(file, 0, size):
                            self._stop_if_retired()
        finally:
            self._note_reads(source)


def _for_reader(source: Source, context: ReadContext) -> AbstractContextManager[Source]:
    return closing(source.for_reader(context)) if isinstance(source, RemoteSource) else nullcontext(source)
