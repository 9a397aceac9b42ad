"""The scheduler's rig with a real KV store behind its worker. A piece holds the token ids that a layer has seen."""

from contextlib import nullcontext, suppress

import numpy as np

from shardwright.protocol.frames import PAGE_TOKENS
from shardwright.protocol.kv_pages import Restore, Seal
from shardwright_worker.kv_store.pieces import RECURRENT, LayerPart, LayerPiece
from shardwright_worker.kv_store.store import KvStore
from shardwright_worker.runner.pages import PageKeeper
from tests.gateway.engine.rig import Rig

PAGED, IN_SLOT = (LayerPart("", layer, "", window, range(1), 1) for layer, window in enumerate((None, RECURRENT)))


class TokenTransfer:
    """The PageTransfer of a TokenRunner."""

    def __init__(self, runner):
        self.parts = (PAGED, IN_SLOT) if runner.pages.slots else (PAGED,)
        self.optional_parts = ()
        self.written = 0  # pieces
        self._runner = runner

    def read(self, part, place):
        if part is PAGED:
            ids = self._runner._cells[place.index * PAGE_TOKENS :][: place.cells]
        else:
            ids = self._runner._slots[place.slot][: place.number * PAGE_TOKENS + place.cells]
        return LayerPiece(part, "ids", np.array(ids, int).tobytes())

    def write(self, part, place, pieces):
        ids = np.frombuffer(pieces[0].data, int)
        self.written += 1
        if part is PAGED:
            self._runner._cells[place.index * PAGE_TOKENS :][: place.cells] = ids
        else:
            self._runner._slots[place.slot] = ids.tolist()

    def can_snapshot(self, tokens, max_length):
        return max_length - tokens <= self._runner._max_rewind


class RestoringRig(Rig):
    """`restart` gives it a new device with the same store, as a new plan does."""

    def __init__(self, *arguments, **options):
        self.store = KvStore()
        self.resumptions = []
        self.is_damaged = lambda: False
        super().__init__(*arguments, **options)
        self.scheduler.restorer.is_on = True
        self.scheduler.on_resumed = self.resumptions.append
        self.shares_cache = True  # a restore may fail

    def reconnect(self):
        """Begins a new session on the same device. What was on its way is lost."""
        self._requests.release_all()
        self._connect(self.runner)
        self.scheduler.restart(*self._shape)

    def hand_over(self):
        self.scheduler.is_paused = True
        self.finish()
        self.scheduler.hand_over()
        self.finish()
        self.scheduler.is_paused = False

    def another(self):
        cache, shards, slots, _, checkpoints = self._shape
        other = RestoringRig(shards, slots, self._can_rewind, cache, checkpoints=checkpoints)
        other.store = self.store
        other._connect(self.runner)
        return other

    def deliver(self):
        self.link.extend(self.scheduler.schedule())
        lookups = self.scheduler.restorer.take_new_lookups()
        for lookup in lookups:
            with suppress(StopIteration):
                lookup.run(self._ask_all).send(None)  # nothing in it waits
        if not (self.link and isinstance(self.link[0], Seal | Restore)):
            return super().deliver() or bool(lookups)
        frame = self.link.popleft()
        self.notices.append(frame)
        table = self._requests.table(frame.request)
        if isinstance(frame, Seal):
            self._keeper.seal(table, frame)
        elif self.is_damaged():
            PageKeeper(self.runner, KvStore()).restore(table, frame)
        else:
            self._keeper.restore(table, frame)
        return True

    def run_until(self, condition):
        while not condition():
            assert self.deliver()

    async def _ask_all(self, question, seconds):
        return [self._keeper.locate(question)]

    def _connect(self, runner):
        super()._connect(runner)
        if not hasattr(runner, "transfer"):
            runner.transfer, runner.slice, runner.on_device = TokenTransfer(runner), None, nullcontext
        self._keeper = PageKeeper(runner, self.store)
