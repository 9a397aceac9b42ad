"""When a running sequence's pages are sealed, and where its sliding-window and recurrent layers get a snapshot."""

from shardwright.protocol.frames import PAGE_TOKENS
from shardwright.protocol.kv_pages import Seal, SnapshotKind
from shardwright_gateway.engine.block_table import RequestBlocks
from shardwright_gateway.engine.checkpoint_policy import Purpose, page_start
from shardwright_gateway.engine.restoring.page_names import PageNames

# In decode every page gets a snapshot. Prefill fills pages a hundred times as fast, and must end a step for one.
STEPS_BETWEEN_SNAPSHOTS = 4
_CHECKPOINT_KINDS = {
    Purpose.SYSTEM_PROMPT: SnapshotKind.SHARED,
    Purpose.PARTING: SnapshotKind.SHARED,
    Purpose.NEWEST: SnapshotKind.TURN,
    Purpose.FALLBACK: SnapshotKind.PASSING,
}


class Sealer:
    """The source of one running sequence's Seal frames. The first names all its pages, so that stores can catch up."""

    def __init__(self, names: PageNames, blocks: RequestBlocks, snapshot_tokens: int | None) -> None:
        """`snapshot_tokens` is the distance between snapshots in prefill, if any layer has a slot."""
        self._names = names
        self._blocks = blocks
        self._snapshot_tokens = snapshot_tokens
        self._sealed_pages = 0

    def limit_chunk(self, tokens: int) -> int:
        """Shortens a chunk of prefill so that it ends at the next snapshot."""
        if self._snapshot_tokens is None:
            return tokens
        return min(tokens, self._snapshot_tokens - self._blocks.sent % self._snapshot_tokens)

    def after_step(self, is_decode: bool) -> Seal | None:
        """Must be called before the step's checkpoint is saved."""
        sent, planned = self._blocks.sent, self._blocks.planned
        if planned and planned[0].position == sent:
            return self._seal(sent, _CHECKPOINT_KINDS[planned[0].purpose])
        if sent // PAGE_TOKENS == self._sealed_pages:
            return None
        is_due = is_decode or (self._snapshot_tokens is not None and sent % self._snapshot_tokens == 0)
        return self._seal(page_start(sent), SnapshotKind.PASSING if is_due else SnapshotKind.NONE)

    def after_drafts(self) -> Seal | None:
        """Seals a page that accepted draft tokens have filled. After the next step its snapshot could not be taken."""
        sent = self._blocks.sent
        return self._seal(page_start(sent), SnapshotKind.PASSING) if sent // PAGE_TOKENS > self._sealed_pages else None

    def at_end(self) -> Seal | None:
        """Seals what accepted draft tokens have filled, and has the last snapshot kept for the next turn."""
        end = page_start(self._blocks.sent)
        is_needed = self._snapshot_tokens is not None or end > self._sealed_pages * PAGE_TOKENS
        return self._seal(end, SnapshotKind.TURN) if is_needed else None

    def at_handover(self) -> Seal | None:
        """Seals all that was sent, up to the last token."""
        return self._seal(self._blocks.sent, SnapshotKind.TURN)

    def _seal(self, tokens: int, snapshot: SnapshotKind) -> Seal | None:
        if not tokens:
            return None
        prefix = self._names.prefix(tokens)
        first = min(self._sealed_pages, len(prefix.names) - 1)
        self._sealed_pages = tokens // PAGE_TOKENS
        if self._snapshot_tokens is None:
            snapshot = SnapshotKind.NONE
        return Seal(self._blocks.request, tokens, prefix.parent(first), prefix.names[first:], snapshot)
