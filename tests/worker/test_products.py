"""Our matrix products on the CPU, by themselves, for each instruction set that this processor has."""

from contextlib import ExitStack

import numpy as np
import pytest

from shardwright.model.storage import F32, I32, WEIGHT_TYPES
from shardwright_worker import ggml
from shardwright_worker.ggml.kernels import instruction_sets
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.ggml.tiles import TILED_TYPES

COLUMNS, ROWS, EXPERTS = 512, 208, 5  # an odd number of tiles
pytestmark = [
    pytest.mark.parametrize("kind", [WEIGHT_TYPES[name] for name in TILED_TYPES], ids=TILED_TYPES),
    pytest.mark.parametrize("instruction_set", instruction_sets()),
]


class Matrices:
    """Some matrices in tiles, and the values that they stand for."""

    def __init__(self, cleanup, instruction_set, kind, stored):
        self._cleanup = cleanup
        self.stored = stored.reshape(-1, ROWS, kind.size(COLUMNS))
        self.values = ggml.dequantize(stored, kind).reshape(-1, ROWS, COLUMNS).astype(np.float64)
        self._device = ggml.Device(False, Threads())
        shape = COLUMNS, ROWS, len(self.stored)
        self.tiles = ggml.Kernels(instruction_set).tile(self._tensor(kind, shape, stored), kind, shape)

    def _tensor(self, kind, shape, values):
        storage = ggml.Storage(self._device.buffer_type, (kind, shape))
        self._cleanup.callback(storage.free)
        ggml.write(storage.tensors[0], values)
        return storage.tensors[0]

    def times(self, x, expert_ids=None):
        """`x` has the axes token, row and column."""
        graph, scratch = self._device.new_graph(16), ggml.Scratch(self._device)
        self._cleanup.callback(graph.free)
        self._cleanup.callback(scratch.free)
        tensor = self._tensor(F32, x.shape[::-1], x)
        if expert_ids is None:
            product = self.tiles.mul_mat(graph, tensor)
        else:
            product = self.tiles.mul_mat_id(graph, tensor, self._tensor(I32, (*expert_ids.shape[::-1], 1), expert_ids))
        graph.output(product)
        scratch.place(graph)
        found = np.empty((*(x.shape[:2] if expert_ids is None else expert_ids.shape), ROWS), np.float32)
        for _ in range(2):  # a graph is used again and again
            ggml.write(product, np.full_like(found, np.nan))
            self._device.compute(graph, alone=True)
        ggml.read(product, found)
        return found


@pytest.fixture
def matrices(instruction_set, kind, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_THREADS", "3")
    with ExitStack() as cleanup:
        yield lambda stored: Matrices(cleanup, instruction_set, kind, stored)


def random_matrices(kind, count):
    """Random bytes reach every code and scale. Only those that may be the top of a float are kept moderate."""
    blocks = np.random.default_rng(0).integers(
        256, size=(count * ROWS * COLUMNS // kind.block_values, kind.block_bytes)
    )
    tops = {"F32": [3], "Q4_K": [1, 3], "Q5_K": [1, 3], "Q6_K": [-1]}.get(kind.name, [1])
    blocks[:, tops] = blocks[:, tops] & 0x83 | 0x38
    return blocks.astype(np.uint8)


def exact_inputs(kind, *shape):
    """Return inputs that rounding leaves as they are, so that any wrong bit of a weight shows."""
    generator, top = np.random.default_rng(1), 32767 if kind.name == "Q8_0" else 127
    x = generator.integers(-top, top + 1, (*shape, COLUMNS))
    x[..., ::32] = top
    return (x * 2.0 ** generator.integers(-3, 3, (*shape, 2)).repeat(COLUMNS // 2, axis=-1)).astype(np.float32)


def assert_close(found, expected):
    assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()


def test_a_product_is_exact_and_the_same_for_any_number_of_tokens(matrices, kind):
    matrix, x = matrices(random_matrices(kind, 1)), exact_inputs(kind, 1, 75)
    found = matrix.times(x)
    assert_close(found, x @ matrix.values[0].T)
    for tokens in range(1, 10):
        assert np.array_equal(matrix.times(x[:, -tokens:]), found[:, -tokens:])


def test_any_number_of_threads_computes_every_row(matrices, kind, monkeypatch):
    """With so many tokens, two threads take further ranges of rows. With sixteen, some get none."""
    x, found = exact_inputs(kind, 1, 300), []
    for threads in (1, 2, 16):
        monkeypatch.setenv("SHARDWRIGHT_THREADS", str(threads))
        matrix = matrices(random_matrices(kind, 1))
        found.append(matrix.times(x))
    assert_close(found[0], x @ matrix.values[0].T)
    assert all(np.array_equal(each, found[0]) for each in found)


@pytest.mark.parametrize("rows_per_token", [1, 3])
def test_each_token_is_multiplied_by_its_own_experts(matrices, kind, rows_per_token):
    experts, x = matrices(random_matrices(kind, EXPERTS)), exact_inputs(kind, 21, rows_per_token)
    generator = np.random.default_rng(2)
    ids = np.array([generator.permutation([0, 1, 3, 4])[:3] for _ in x], np.int32)  # one expert has no token
    found = experts.times(x, ids)
    assert_close(found, (experts.values[ids] @ x[..., None])[..., 0])
    assert np.array_equal(experts.times(x[-1:], ids[-1:]), found[-1:])


@pytest.mark.parametrize("byte", [0x00, 0x80, 0xFF])
def test_the_largest_codes_and_inputs_overflow_no_sum(matrices, kind, byte):
    stored = random_matrices(kind, 1)
    codes = {"F32": slice(3), "Q4_K": slice(16, None), "Q5_K": slice(16, None), "Q6_K": slice(192)}
    stored[:, codes.get(kind.name, slice(2, None))] = byte
    matrix, x = matrices(stored), np.ones((1, 2, COLUMNS), np.float32)
    x[0, 1] = -1
    assert_close(matrix.times(x), x @ matrix.values[0].T)


def test_a_token_that_is_not_finite_shows_and_spoils_no_other(matrices, kind):
    matrix, x = matrices(random_matrices(kind, 1)), exact_inputs(kind, 1, 4)
    x[0, 0, 300], x[0, 1, 7], x[0, 2] = np.nan, np.inf, 0
    (found,) = matrix.times(x)
    assert not np.isfinite(found[:2]).any()
    assert not found[2].any()
    assert_close(found[3], matrix.values[0] @ x[0, 3])


def test_rows_are_read_back_as_they_were_stored(matrices, kind):
    matrix = matrices(random_matrices(kind, 1))
    found = np.empty_like(matrix.stored[0])
    for row, into in enumerate(found):
        matrix.tiles.read_row(row, into)
    assert np.array_equal(found, matrix.stored[0])
