"""A model's own layer for multi-token prediction, against transformers' implementation of it."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch

from shardwright.api.capacity import RECURRENT_DRAFT_TOKENS, ShardCapacity
from shardwright.api.spec import Precision
from shardwright.protocol.drafts import DraftParams
from shardwright.protocol.frames import PAGE_TOKENS, BatchEntry, Step
from shardwright.protocol.kv_pages import NO_PARENT, NamedPrefix, Restore, Seal, SnapshotKind
from shardwright_worker.kv_store.store import KvStore
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.pages import PageKeeper
from shardwright_worker.sampling.draft_source import DraftQuery
from tests.support import engine, mtp_models
from tests.support.accuracy import assert_near
from tests.support.architectures import IDS, errors
from tests.support.engine import pipeline

CAPACITY = ShardCapacity(1024, 512, slots=2, draft_tokens=RECURRENT_DRAFT_TOKENS, mtp=True)
NAMES = (bytes(range(len(NO_PARENT))),)
PAGE = NamedPrefix(NAMES, PAGE_TOKENS)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return functools.cache(lambda name: mtp_models.save(name, tmp_path_factory.mktemp(name)))


class Session:
    """The shards of a pipeline, with the drafter's view of the last."""

    def __init__(self, runners):
        self.shards = [BatchRunner(runner) for runner in runners]

    def step(self, *parts):
        """Each part is a request, its tokens with any drafts, the span of them to run, and how many are drafts."""
        entries = tuple(
            BatchEntry(
                request,
                start,
                end - start,
                1 + drafts if end == len(tokens) else 0,
                drafts=drafts,
                draft_params=DraftParams(start, tuple(tokens[start : end + 1])),
            )
            for request, tokens, start, end, drafts in parts
        )
        ids = [token for _, tokens, start, end, _ in parts for token in tokens[start:end]]
        frame = Step(entries, np.array(ids, np.int32)[:, None])
        for shard in self.shards:
            frame = shard.run(engine.through_link(frame))
        return [list(tokens) for tokens in frame.tokens]

    def draft(self, request, accepted, count):
        """Return so many greedy drafts, and the logits of each."""
        source, drafts, rows = self.shards[-1].draft_source, [], []
        for _ in range(count):
            rows.append(
                source.next_logits(DraftQuery(request, accepted + drafts, len(accepted), True, True)).values.copy()
            )
            drafts.append(int(rows[-1].argmax()))
        return drafts, np.array(rows)


def assert_rows_match(expected, found):
    assert_near("largest error", errors(expected, found).max(), 0.00068, at_most=0.03)


def assert_drafts_match(saved, session, request, accepted):
    drafts, found = session.draft(request, accepted, 3)
    expected = saved.draft_logits(accepted, drafts[:-1])
    assert_rows_match(expected, found)
    assert drafts == expected.argmax(axis=1).tolist()


def check_drafts(saved, path):
    """After a prompt in two chunks, after a wrong draft, and across the end of a page that the request lacks."""
    with pipeline(path, [2], capacity=CAPACITY) as (runners, _):
        session, text = Session(runners), IDS[:59]
        session.step((1, text, 0, 40, 0))
        text = text + session.step((1, text, 40, 59, 0))[0]
        assert_drafts_match(saved, session, 1, text)
        text += session.step((1, [*text, 1, 2], 59, 62, 2))[0][:1]
        assert_drafts_match(saved, session, 1, text)
        for _ in range(3):  # with no drafts asked for
            text += session.step((1, text, len(text) - 1, len(text), 0))[0]
        assert_drafts_match(saved, session, 1, text)
        assert runners[-1].pages.used_pages == 1


@pytest.mark.parametrize("as_gguf", [False, True], ids=["safetensors", "GGUF"])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next", "glm-4.5", "deepseek-v3", "glm-4.7-flash"])
def test_an_mtp_layer_gives_the_drafts_of_transformers(with_mtp, tmp_path, name, as_gguf):
    saved = with_mtp(name)
    check_drafts(saved, saved.as_gguf(tmp_path / "gguf") if as_gguf else saved.folder)


@pytest.mark.parametrize("backend", ["CellLists", "Spans", "SparseSpans", "GatheredSpans"])
def test_it_does_so_on_every_back_end(with_mtp, monkeypatch, backend):
    engine.use_backend(monkeypatch, backend)
    check_drafts(with_mtp("qwen3.5"), with_mtp("qwen3.5").folder)


@pytest.mark.parametrize("backend", ["PageTables", "CellLists"])
@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.5"])
def test_each_request_of_a_step_drafts_from_its_last_accepted_token(with_mtp, monkeypatch, name, backend):
    engine.use_backend(monkeypatch, backend)
    saved, text, other = with_mtp(name), IDS[:20], IDS[30:45]
    with pipeline(saved.folder, capacity=CAPACITY) as (runners, _):
        session = Session(runners)
        for start in (0, 20, 21, 22):
            text += session.step((1, text, start, len(text), 0))[0]
        session.shards[0].release_all()
        session.step((1, text[:20], 0, 20, 0))
        sampled, first = session.step((1, [*text[:23], 1], 20, 24, 3), (2, other, 0, 15, 0))
        assert sampled[:3] == text[21:]
        assert_drafts_match(saved, session, 2, other + first)
        assert_drafts_match(saved, session, 1, text)
        stale = DraftQuery(1, text[:-1], len(text) - 1, True, True)
        assert session.shards[0].draft_source.next_logits(stale) is None


@pytest.mark.parametrize("sealed_with_mtp", [True, False])
def test_a_request_is_restored_with_or_without_the_layers_pages(with_mtp, sealed_with_mtp):
    saved, store, text = with_mtp("qwen3.5"), KvStore(), IDS[:70]
    with pipeline(saved.folder, capacity=replace(CAPACITY, mtp=sealed_with_mtp)) as (runners, _):
        session = Session(runners)
        session.step((1, text, 0, 64, 0))
        PageKeeper(runners[0], store).seal(session.shards[0].table(1), Seal(1, 64, NO_PARENT, NAMES, SnapshotKind.TURN))
        (sampled,) = session.step((1, text, 64, 70, 0))
    logits = []
    for earlier in (IDS[100:164], IDS[120:184]):
        with pipeline(saved.folder, capacity=CAPACITY) as (runners, _):
            session = Session(runners)
            session.step((2, earlier, 0, 64, 0))
            session.shards[0].release_all()
            PageKeeper(runners[0], store).restore(session.shards[0].table(1), Restore(1, PAGE))
            assert session.step((1, text, 64, 70, 0)) == [sampled]
            logits.append(session.draft(1, text + sampled, 1)[1])
    assert np.array_equal(*logits)  # nothing is left of the page's last owner
    if sealed_with_mtp:
        assert_rows_match(saved.draft_logits(text + sampled, []), logits[0])


def test_the_profile_has_what_the_last_shard_holds_for_it(with_mtp):
    folder, held = with_mtp("qwen3.5-moe").folder, []
    for mtp in (False, True):
        with pipeline(folder, [2], capacity=replace(CAPACITY, mtp=mtp)) as (runners, weights):
            storage = runners[1].forward_pass.kv_storage.storage
            held.append([weights[0].size, weights[1].size + weights[1].host_size, storage.size])
    profile = engine.describe(folder)
    more_weights = profile.mtp.weights[Precision.FULL] + profile.embedding[Precision.FULL]
    expected = [0, more_weights, profile.mtp.cache_bytes_per_token * CAPACITY.cache_tokens]
    assert np.subtract(held[1], held[0]).tolist() == pytest.approx(expected, rel=0.01)


def test_a_model_whose_mtp_layer_is_incomplete_opens_without_it(with_mtp, tmp_path):
    folder = with_mtp("qwen3.5").folder
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors["mtp.layers.0.self_attn.k_proj.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    assert engine.describe(tmp_path) == engine.describe(folder).model_copy(update={"mtp": None})
