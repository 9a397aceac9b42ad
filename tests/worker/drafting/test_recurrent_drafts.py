"""Draft tokens on recurrent layers and sliding windows: those that were wrong leave nothing behind."""

from dataclasses import replace

import numpy as np
import pytest

from shardwright.api.capacity import RECURRENT_DRAFT_TOKENS, ShardCapacity
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.protocol.frames import PAGE_TOKENS, LinkError, SaveCheckpoint, SharePrefix
from shardwright.protocol.kv_pages import NO_PARENT, NamedPrefix, Restore, Seal, SnapshotKind
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.kv_store.store import KvStore
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.pages import PageKeeper
from tests.support import engine, groups
from tests.support.accuracy import FULL_ERRORS
from tests.support.architectures import IDS, assert_matches
from tests.support.engine import pipeline

CAPACITY = ShardCapacity(2048, 512, slots=3, checkpoints=1, draft_tokens=RECURRENT_DRAFT_TOKENS)
WRONG = [1, 2] * 8  # IDS has neither
NAMES = (bytes(range(len(NO_PARENT))),)


def run(runner, *entries):
    """Run one step. Each entry is a block table, a position, ids and a count of drafts; its logits come back."""
    paged = [runner.allocate(table, position, len(ids), drafts) for table, position, ids, drafts in entries]
    hidden = runner.forward(paged, np.array([token for entry in entries for token in entry[2]], np.int32)[:, None])
    return np.split(engine.head(runner, hidden), np.cumsum([entry.tokens for entry in paged])[:-1])


def states(runner, table):
    found = []
    for _, spec, tensors, _ in runner.forward_pass.kv_storage.own_tensors():
        for tensor, values in zip(tensors, spec.recurrent, strict=False):
            found.append(np.empty(values, np.float32))
            ggml.read(tensor, found[-1], table.slot * found[-1].nbytes)
    return np.concatenate(found)


def speculate(draw, found, length):
    """Yield a request's entries: runs of drafts that turn wrong somewhere, each cut into steps that are in flight."""
    table = BlockTable()
    while (settled := len(found)) < length:
        certain = min(int(draw.choice([1, 1, 1, 2, 20])), length - settled)
        drafts = int(draw.choice([0, 1, 3, 6, 15]))
        right = IDS[settled : min(settled + certain + int(draw.integers(drafts + 1)), length)]
        ids = (right + WRONG)[: certain + drafts]
        ends = sorted({*draw.integers(certain, len(ids) + 1, draw.integers(3)).tolist(), len(ids)})
        rows = []
        for start, end in zip([0, *ends], ends, strict=False):
            rows += list((yield table, settled + start, ids[start:end], end - certain))
        found += rows[: len(right)]


def speculate_together(runner, requests, length):
    """Return each request's logits for the first IDS."""
    draw, found = np.random.default_rng(0), [[] for _ in range(requests)]
    entries = {texts: next(texts) for texts in (speculate(draw, rows, length) for rows in found)}
    while entries:
        for texts, logits in zip(list(entries), run(runner, *entries.values()), strict=True):
            try:
                entries[texts] = texts.send(logits)
            except StopIteration:
                del entries[texts]
    return np.concatenate(found)


@pytest.mark.parametrize("backend", ["PageTables", "CellLists", "Spans"])
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "gemma-3"])
def test_requests_with_drafts_in_flight_get_the_logits_of_their_accepted_tokens(saved, monkeypatch, name, backend):
    engine.use_backend(monkeypatch, backend)
    folder, expected = saved(name)
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        found = speculate_together(runner, 2, len(IDS))
    assert_matches(np.tile(expected, (2, 1)), found, FULL_ERRORS[name])


def test_every_rank_of_a_group_takes_wrong_drafts_back(saved):
    folder, expected = saved("qwen3.5")
    with groups.groups(folder, (1, 1), capacity=CAPACITY) as (group,):
        assert_matches(expected[:80], speculate_together(group, 1, 80))


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_wrong_drafts_leave_the_recurrent_state_as_it_was(saved, name):
    drafting, plain = BlockTable(), BlockTable()
    with pipeline(saved(name)[0], capacity=CAPACITY) as ((runner,), _):
        for table in (drafting, plain):
            run(runner, (table, 0, IDS[:20], 0))
        before = states(runner, drafting)
        run(runner, (drafting, 20, IDS[20:25] + WRONG[:3], 8))
        run(runner, (drafting, 28, WRONG[:8], 16))
        assert np.array_equal(states(runner, drafting), before)
        run(runner, (drafting, 25, IDS[25:26], 0), (plain, 20, IDS[20:26], 0))
        wanted = states(runner, plain)
        assert np.linalg.norm(before - wanted) > 0.1 * np.linalg.norm(wanted)
        # A GPU's products round differently for other numbers of rows.
        assert np.linalg.norm(states(runner, drafting) - wanted) <= (2e-3 if engine.ON_GPU else 1e-4) * np.linalg.norm(
            wanted
        )


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "gemma-3"])
def test_a_snapshot_amid_drafts_holds_only_the_tokens_before_it(saved, name):
    (folder, expected), first, second = saved(name), BlockTable(), BlockTable()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        keeper = PageKeeper(runner, KvStore())
        run(runner, (first, 0, IDS[:60], 0))
        run(runner, (first, 60, IDS[60:66] + WRONG[:6], 11))
        keeper.seal(first, Seal(1, PAGE_TOKENS, NO_PARENT, NAMES, SnapshotKind.TURN))
        assert_matches(expected[66:70], run(runner, (first, 66, IDS[66:70], 3))[0])
        runner.pages.release(first)  # its slot, which the next one takes, still has drafts
        keeper.restore(second, Restore(2, NamedPrefix(NAMES, PAGE_TOKENS)))
        assert not second.fault
        assert_matches(expected[64:70], run(runner, (second, 64, IDS[64:70], 5))[0])


def test_no_snapshot_is_made_of_a_state_that_has_gone_beyond_it(saved):
    first, second = BlockTable(), BlockTable()
    with pipeline(saved("qwen3.5")[0], capacity=CAPACITY) as ((runner,), _):
        keeper = PageKeeper(runner, KvStore())
        run(runner, (first, 0, IDS[:60], 0))
        run(runner, (first, 60, IDS[60:66], 5))
        run(runner, (first, 66, IDS[66:68], 1))
        keeper.seal(first, Seal(1, PAGE_TOKENS, NO_PARENT, NAMES, SnapshotKind.TURN))
        keeper.restore(second, Restore(2, NamedPrefix(NAMES, PAGE_TOKENS)))
        assert second.fault


@pytest.mark.parametrize("in_ram", [False, True])
def test_a_checkpoint_has_the_drafts_that_were_right(saved, in_ram):
    folder, expected = saved("qwen3.5")
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        requests = BatchRunner(runner)
        run(runner, (requests.table(1), 0, IDS[:58], 0))
        run(runner, (requests.table(1), 58, IDS[58:60] + WRONG[:3], 4))
        run(runner, (requests.table(1), 60, IDS[60:64], 3))
        requests.apply(SaveCheckpoint(2, 1, 1, in_ram))
        requests.apply(SharePrefix(3, 2, 1))
        runner.copy_slot(runner.pages.restore(requests.table(3)))
        assert_matches(expected[64:70], run(runner, (requests.table(3), 64, IDS[64:70], 5))[0])


def test_what_cannot_be_taken_back_is_refused(saved):
    folder, table = saved("qwen3.5")[0], BlockTable()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        run(runner, (table, 0, IDS[:20], 0))
        with pytest.raises(LinkError, match="can take back 16 draft tokens, not 17"):
            run(runner, (table, 20, IDS[20:38], 17))
        run(runner, (table, 20, IDS[20:24], 3))
        with pytest.raises(LinkError, match="cannot go back from position 20 to 19"):
            run(runner, (table, 19, IDS[19:20], 0))
    released = replace(CAPACITY, draft_tokens=0)
    with pipeline(folder, capacity=released) as ((runner,), _), pytest.raises(LinkError, match="take back 0 draft"):
        run(runner, (BlockTable(), 0, IDS[:4], 3))


def test_a_mixer_that_keeps_no_inputs_rules_drafts_out(saved, monkeypatch):
    folder = saved("qwen3.5")[0]
    assert engine.describe(folder).can_verify_drafts
    monkeypatch.setattr(GatedDeltaNet, "draft_input_sizes", ())
    assert not engine.describe(folder).can_verify_drafts


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_the_profile_has_the_size_of_the_draft_log(saved, name):
    folder, sizes = saved(name)[0], []
    for draft_tokens in (0, RECURRENT_DRAFT_TOKENS):
        with pipeline(folder, capacity=replace(CAPACITY, draft_tokens=draft_tokens)) as ((runner,), _):
            sizes.append(runner.forward_pass.kv_storage.storage.size)
    per_token = sum(layer.draft_bytes_per_token for layer in engine.describe(folder).layers)
    assert sizes[1] - sizes[0] == pytest.approx(per_token * (CAPACITY.slots * RECURRENT_DRAFT_TOKENS + 1), rel=0.01)
