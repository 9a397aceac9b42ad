"""A request's pages and slot, read from one pipeline as pieces and written to another, on any device."""

import functools
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.storage import weights_of
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright.sources import open_source
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.kv_cache.transfer import DevicePlace
from shardwright_worker.kv_store.pieces import RECURRENT, LayerPiece
from shardwright_worker.runner.model_runner import ModelRunner
from tests.support import engine, ggufs, groups, models
from tests.support.accuracy import INT8_CACHE_ERRORS
from tests.support.architectures import VOCABULARY, assert_matches, errors, reconfigured

FULL = ShardCapacity(cache_tokens=2048, max_seq_len=512, slots=2)
INT8 = replace(FULL, cache_precision=Precision.INT8)
PAGED, WINDOWED, HYBRID, SHARED, MAMBA = KINDS = "qwen3", "gemma-3", "qwen3.5", "gemma-4-shared", "nemotron-h"
LATENT = "deepseek-v3"
BACKENDS = ("PageTables", "CellLists", "Spans", "SparseSpans", "GatheredSpans")
WINDOW, RING = 100, 256
TOKENS = 300  # once around a ring, and into a page
IDS = np.random.default_rng(0).integers(3, VOCABULARY, 450).tolist()
NEXT_STEPS = (1, 1, 30)  # into the next page

both_precisions = pytest.mark.parametrize("capacity", [FULL, INT8], ids=["F16", "Int8"])


@pytest.fixture(scope="module")
def path_of(saved, tmp_path_factory):
    @functools.cache
    def path(name):
        if name == "tiled":  # as a GGUF has its value heads
            return ggufs.convert(saved(HYBRID)[0], tmp_path_factory.mktemp(name) / "model.gguf")
        if name == WINDOWED:
            return reconfigured(saved(name)[0], tmp_path_factory.mktemp(name) / "wider", {"sliding_window": WINDOW})
        return saved(name)[0]

    return path


def key_of(part, place, head):
    """A layer of sparse attention has both pages and a recurrent state."""
    return part.layer, part.window == RECURRENT, place.number, head


class Request:
    """One request in a pipeline of model runners or of groups."""

    def __init__(self, stages):
        self.tables = [BlockTable() for _ in stages]
        self.stages = stages

    def step(self, position, tokens):
        data = np.array(IDS[position : position + tokens], np.int32)[:, None]
        for index, stage in enumerate(self.stages):
            data = stage.forward([stage.allocate(self.tables[index], position, tokens)], data)
        return data

    def prefill(self, tokens=TOKENS):
        for position in range(0, tokens, FULL.step_tokens):
            self.step(position, min(FULL.step_tokens, tokens - position))
        return self

    def go_on(self, tokens=TOKENS):
        starts = np.cumsum([tokens, *NEXT_STEPS]).tolist()
        return engine.head(self.stages[-1], np.concatenate(list(map(self.step, starts, NEXT_STEPS))))

    def places(self, tokens):
        for index, stage in enumerate(self.stages):
            table = self.tables[index]
            for runner in getattr(stage, "runners", [stage]):
                with runner.on_device(None):
                    for part in runner.transfer.parts:
                        for number in part.needed_pages(tokens):
                            cells = min(tokens - number * PAGE_TOKENS, PAGE_TOKENS)
                            yield runner.transfer, part, DevicePlace(number, table.indices()[number], table.slot, cells)

    def read(self, tokens=TOKENS):
        """Return a piece for each layer, page and head, cut as the KV store cuts them."""
        pieces = {}
        for transfer, part, place in self.places(tokens):
            piece = transfer.read(part, place)
            for head, data in zip(part.heads, np.split(np.array(piece.data), len(part.heads)), strict=True):
                one_head = part._replace(heads=range(head, head + 1))
                pieces[key_of(part, place, head)] = LayerPiece(one_head, piece.encoding, data.tobytes())
        return pieces

    def write(self, pieces, tokens=TOKENS, joined=False):
        for index, stage in enumerate(self.stages):
            stage.allocate(BlockTable(), 0, 70)  # so that it gets other pages and another slot
            stage.allocate(self.tables[index], 0, tokens)
        for transfer, part, place in self.places(tokens):
            own = [pieces[key_of(part, place, head)] for head in part.heads]
            if joined:
                own = [LayerPiece(part, own[0].encoding, b"".join(piece.data for piece in own))]
            transfer.write(part, place, own)
        return self


@functools.cache
def undisturbed(path, capacity, tokens=TOKENS):
    """Return the pieces after so many tokens and the logits that follow, on the device's own attention back end."""
    with engine.pipeline(path, capacity=capacity) as (runners, _):
        request = Request(runners).prefill(tokens)
        return request.read(tokens), request.go_on(tokens)


def restored(path, pieces, capacity=FULL, tokens=TOKENS, cuts=()):
    """Return the pieces as they are read back from another pipeline, and the logits there."""
    with engine.pipeline(path, cuts, capacity=capacity) as (runners, _):
        request = Request(runners).write(pieces, tokens, joined=True)
        return request.read(tokens), request.go_on(tokens)


def assert_same(expected, found):
    """Other back ends than ours add cells up in an order that depends on where they are."""
    if engine.device().kernels:
        np.testing.assert_array_equal(found, expected)
    else:
        assert_matches(expected, found)


def assert_like_int8(name, expected, found):
    assert np.median(errors(expected, found)) < 2 * INT8_CACHE_ERRORS[name]


@both_precisions
@pytest.mark.parametrize(("name", "tokens"), [*((name, TOKENS) for name in KINDS), (WINDOWED, 5 * PAGE_TOKENS)])
def test_a_request_goes_on_undisturbed_in_other_pages_and_with_another_cut(path_of, name, capacity, tokens):
    path = path_of(name)
    pieces, expected = undisturbed(path, capacity, tokens)
    read_back, found = restored(path, pieces, capacity, tokens, cuts=[2])
    assert read_back == pieces
    if capacity is INT8 and not engine.device().kernels:
        assert_like_int8(name, expected, found)
    else:
        assert_same(expected, found)


@both_precisions
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_pages_pass_between_attention_back_ends_and_lose_no_bit(path_of, monkeypatch, capacity, backend):
    path = path_of(WINDOWED)  # which has paged layers too
    pieces, expected = undisturbed(path, capacity)
    with monkeypatch.context() as patch:
        engine.use_backend(patch, backend)
        in_rows, there = restored(path, pieces, capacity)
    read_back, back = restored(path, in_rows, capacity)
    assert read_back == pieces
    assert {piece.encoding.split()[1] for piece in in_rows.values()} == {"rows"}
    for found in (there, back):
        assert_like_int8(WINDOWED, expected, found) if capacity is INT8 else assert_matches(expected, found)


@both_precisions
def test_latent_pages_pass_to_another_cut_and_back_end_and_lose_no_bit(path_of, monkeypatch, capacity):
    path = path_of(LATENT)
    pieces, expected = undisturbed(path, capacity)
    assert {len(piece.data) for piece in pieces.values()} == {PAGE_TOKENS * (384 if capacity is FULL else 204)}
    with monkeypatch.context() as patch:
        engine.use_backend(patch, "Spans")
        in_rows, there = restored(path, pieces, capacity, cuts=[2])
    read_back, back = restored(path, in_rows, capacity)
    assert read_back == pieces
    for found in (there, back):
        assert_like_int8(LATENT, expected, found) if capacity is INT8 else assert_matches(expected, found)


@pytest.mark.parametrize("name", [PAGED, SHARED, LATENT])
@pytest.mark.parametrize("backend", ["PageTables", "GatheredSpans"])
def test_pages_are_converted_between_a_full_and_an_int8_cache(path_of, monkeypatch, name, backend):
    path = path_of(name)
    full, expected = undisturbed(path, FULL)
    int8, _ = undisturbed(path, INT8)
    engine.use_backend(monkeypatch, backend)
    for pieces, capacity in ((full, INT8), (int8, FULL)):
        assert_like_int8(name, expected, restored(path, pieces, capacity)[1])


@pytest.mark.parametrize(("name", "capacity"), [*((name, FULL) for name in (*KINDS, "tiled")), (WINDOWED, INT8)])
def test_pieces_are_cut_for_a_tensor_parallel_group_and_joined_again(path_of, name, capacity):
    path = path_of(name)
    pieces, expected = undisturbed(path, capacity)
    with groups.groups(path, (1, 1), capacity=capacity) as stages:
        assert [runner.transfer.parts[0].heads for runner in stages[0].runners] == [range(1), range(1, 2)]
        sliced = Request(stages).write(pieces).go_on()
    with groups.groups(path, (1, 1), capacity=capacity) as stages:
        from_ranks = Request(stages).prefill().read()
    for found in (sliced, restored(path, from_ranks, capacity)[1]):
        assert_like_int8(name, expected, found) if capacity is INT8 else assert_matches(expected, found)


def test_a_window_that_was_paged_can_become_a_ring(path_of):
    path = path_of(WINDOWED)
    pieces, expected = undisturbed(path, replace(FULL, slots=8))
    assert {piece.part.window for piece in pieces.values()} == {None}
    read_back, found = restored(path, pieces)
    assert {piece.part.window for piece in read_back.values()} == {WINDOW, None}
    assert_same(expected, found)


@pytest.mark.parametrize(("name", "windows"), [(HYBRID, [RECURRENT, None] * 2), (SHARED, [24, None] * 2)])
def test_each_layer_that_keeps_anything_has_a_part(path_of, name, windows):
    with engine.pipeline(path_of(name), capacity=FULL) as ((runner,), _):
        assert [(part.layer, part.window) for part in runner.transfer.parts] == list(enumerate(windows))


@both_precisions
@pytest.mark.parametrize("backend", ["PageTables", "Spans"])
def test_a_piece_has_nothing_of_the_cells_beyond_its_tokens(path_of, monkeypatch, capacity, backend):
    engine.use_backend(monkeypatch, backend)
    with engine.pipeline(path_of(PAGED), capacity=capacity) as ((runner,), _):
        request = Request([runner]).prefill(20)
        part, page = runner.transfer.parts[0], DevicePlace(0, 0, 0, PAGE_TOKENS)
        before = runner.transfer.read(part, page)  # the cache began as zeros
        request.step(20, 44)
        after = runner.transfer.read(part, page._replace(cells=20))
        assert bytes(after.data) == bytes(before.data) != bytes(runner.transfer.read(part, page).data)
        assert after.data.obj.base is None
        assert len(after.data) == after.data.obj.nbytes


def test_a_snapshot_is_possible_for_exactly_as_long_as_the_slot_has_it(path_of):
    last_intact = (TOKENS + 1 - WINDOW) // PAGE_TOKENS * PAGE_TOKENS + RING
    with engine.pipeline(path_of(WINDOWED), capacity=FULL) as ((runner,), _):
        request = Request([runner]).prefill()
        pieces = request.read()
        for position in (TOKENS, last_intact - 128):
            request.step(position, min(128, last_intact - position))
        assert runner.transfer.can_snapshot(TOKENS, last_intact)
        assert request.read() == pieces
        request.step(last_intact, 1)
        assert not runner.transfer.can_snapshot(TOKENS, last_intact + 1)
        assert request.read() != pieces
    for name, after_drafts in ((HYBRID, False), (PAGED, True)):
        with engine.pipeline(path_of(name), capacity=FULL) as ((runner,), _):
            table = BlockTable()
            engine.run(runner, (table, 0, [5] * 9))
            assert runner.transfer.can_snapshot(8, 9)
            assert runner.settle(table.slot, 9)
            assert runner.settle(table.slot, 8) == after_drafts


def test_what_is_unfit_is_refused_and_nothing_is_written(path_of):
    with engine.pipeline(path_of(HYBRID), capacity=INT8) as ((runner,), _):
        Request([runner]).prefill(64)
        transfer, place = runner.transfer, DevicePlace(0, 0, 0, PAGE_TOKENS)
        for part in transfer.parts[:2]:
            piece = transfer.read(part, place)
            zeros = replace(piece, data=bytes(len(piece.data)))
            unfit = [
                ([], "do not have heads"),
                ([zeros, zeros], "do not have heads"),
                ([replace(zeros, data=zeros.data[1:])], "bytes are not"),
                ([replace(zeros, encoding="F8 rows")], "encoding"),
                *(
                    ([replace(zeros, part=part._replace(**change))], "another layer, model or variant")
                    for change in ({"model": "other"}, {"variant": "other"}, {"layer": 3}, {"all_heads": 4})
                ),
            ]
            if part.window is None:
                infinite = np.full((2, 2, PAGE_TOKENS, 64), np.inf, np.float16)
                infinite[:, 0] = 0  # the keys, which are converted first
                unfit.append(([LayerPiece(part, "F16 rows", infinite.tobytes())], "cannot hold"))
            for pieces, message in unfit:
                with pytest.raises(ValueError, match=message):
                    transfer.write(part, place, pieces)
            with pytest.raises(ValueError, match="has no"):
                transfer.write(part, place._replace(index=INT8.cache_tokens // PAGE_TOKENS, slot=INT8.slots), [zeros])
            assert bytes(transfer.read(part, place).data) == bytes(piece.data)


def variants(path, **options):
    with engine.pipeline(path, **options) as (runners, _):
        return [part.variant for runner in runners for part in runner.transfer.parts]


def test_variants_follow_long_rope_and_neither_cuts_nor_precisions(path_of):
    path = path_of("phi-3-long")
    long = variants(path, capacity=FULL)
    assert variants(path, cuts=[1], weights="Int8", capacity=replace(INT8, max_seq_len=65)) == long
    assert not set(variants(path, capacity=replace(FULL, max_seq_len=64))) & set(long)


def test_a_recurrent_layer_after_long_rope_differs_too(path_of, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
    rope |= {"short_factor": [1] * 8, "long_factor": [4] * 8, "original_max_position_embeddings": 64}
    path = reconfigured(path_of(HYBRID), tmp_path / "long", {"rope_parameters": rope})
    short, long = (variants(path, cuts=[2], capacity=replace(FULL, max_seq_len=length)) for length in (64, 512))
    assert [one == other for one, other in zip(short, long, strict=True)] == [True, False, False, False]


def overwrite_a_tensor_of_the_first_layer(folder):
    with closing(open_source(ModelRef(source=f"file://{folder}"))) as source:
        stored = weights_of(open_checkpoint(source).layers[0])[-1].pieces[-1].stored
    with (folder / stored.file).open("r+b") as file:
        file.seek(stored.start)
        file.write(bytes(stored.end - stored.start))


def test_files_that_are_replaced_in_place_never_meet_the_old_pages(tmp_path):
    folder = tmp_path / "model"
    models.write_checkpoint(folder)
    old = variants(folder)
    assert variants(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)) == old
    assert not set(variants(reconfigured(folder, tmp_path / "other", {"rope_theta": 50.0}))) & set(old)

    def variants_from(weights, precision):
        weights.load(weights.keys(range(4), precision))
        runner = ModelRunner(weights, range(4), precision, FULL, model="key")
        runner.free()
        assert {part.model for part in runner.transfer.parts} == {"key"}
        return [part.variant for part in runner.transfer.parts]

    with engine.pipeline(folder) as (_, (weights,)):
        overwrite_a_tensor_of_the_first_layer(folder)
        assert variants_from(weights, Precision.FULL) == old  # it still runs the old weights
        assert not set(variants_from(weights, Precision.INT8)) & set(old)
    assert not set(variants(folder, cuts=[2])) & set(old)
