"""Requests that share steps and pages, with our kernels and with ggml's."""

from types import SimpleNamespace

import numpy as np
import pytest

from shardwright.model.room import Room
from shardwright.wire import NOT_FINITE, PAGE_TOKENS, Part, Step
from shardwright_worker.cache import Lease
from shardwright_worker.ggml.kernels import load_kernels
from shardwright_worker.steps import Requests
from tests.support import engine, ggufs
from tests.support.architectures import IDS, assert_matches, errors
from tests.support.engine import head, logits, pipeline

ROOM = Room(cache_tokens=2048, max_seq_len=512, slots=3)


@pytest.fixture(params=["off"] if engine.ON_GPU else ["on", "off"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_KERNELS", request.param)
    if not (found := load_kernels()) and request.param != "off":
        pytest.skip("not for this processor")
    monkeypatch.setattr(engine.device(), "kernels", found)
    monkeypatch.setattr(engine.device(), "_threads", SimpleNamespace(count=lambda alone: 2))
    return found


def run(stage, *turns):
    """One step. Each turn is a lease, a position and ids; the logits of each come back."""
    seats = [stage.seat(lease, position, len(ids)) for lease, position, ids in turns]
    hidden = stage.forward(seats, np.array([token for *_, ids in turns for token in ids], np.int32)[:, None])
    return np.split(head(stage, hidden), np.cumsum([len(ids) for *_, ids in turns])[:-1])


@pytest.mark.parametrize("name", ["llama-3", "gemma-3", "gemma-4-shared", "gpt-oss", "qwen3.5"])
def test_a_request_gets_the_same_logits_in_any_company(saved, kernels, name):
    (folder, expected), draw = saved(name), np.random.default_rng(0)
    texts, found = {Lease(): IDS[::-1], (ours := Lease()): IDS, Lease(): IDS[7:]}, []
    with pipeline(folder, room=ROOM) as ((stage,), _):
        while ours.length < len(IDS):
            sizes = draw.choice([1, 1, 1, 3, 40], len(texts))
            chunks = {
                lease: ids[lease.length :][:size] for (lease, ids), size in zip(texts.items(), sizes, strict=True)
            }
            turns = [(lease, lease.length, ids) for lease, ids in chunks.items() if ids]
            found += [rows for (lease, *_), rows in zip(turns, run(stage, *turns), strict=True) if lease is ours]
    assert_matches(expected, np.concatenate(found))


@pytest.mark.parametrize("name", ["llama-3", "gemma-3"])
def test_wrong_guesses_leave_no_trace(saved, kernels, name):
    (folder, expected), lease = saved(name), Lease()
    with pipeline(folder, room=ROOM) as ((stage,), _):
        found = [run(stage, (lease, at, IDS[at : at + 5] + [9] * 11))[0][:-11] for at in range(0, len(IDS), 5)]
    assert_matches(expected, np.concatenate(found))


def test_pages_that_are_shared_kept_and_moved_hold_the_same(saved, kernels):
    (folder, expected), first, second = saved("llama-3"), Lease(), Lease()
    with pipeline(folder, room=ROOM) as ((stage,), _):
        for lease in [*(Lease() for _ in range(12)), first]:
            run(stage, (lease, 0, IDS[:100] if lease is first else IDS[1:101]))
            stage.pages.keep(lease)
        stage.pages.share(second, first, 1)
        ahead, anew = run(stage, (second, PAGE_TOKENS, IDS[PAGE_TOKENS:128]), (first, 100, IDS[100:128]))
        assert_matches(expected[PAGE_TOKENS:128], ahead)
        assert_matches(expected[100:128], anew)
        assert stage.pages.lent == 2 * 13 + 1


def test_a_request_that_overflows_fails_alone_and_spoils_no_page(saved, kernels):
    folder, expected = saved("llama-3")
    with pipeline(folder, [2], room=ROOM) as ((first, last), _):
        hidden = first.forward([first.seat(Lease(), 0, 20)], np.array(IDS[:20], np.int32)[:, None])
        requests, broken = Requests(last), np.full_like(hidden, np.inf)
        parts = Part(1, 0, 20, 1), Part(2, 0, 10, 1)
        result = requests.run(Step(parts, np.concatenate([broken, hidden[:10]])))
        assert result.tokens == ((NOT_FINITE,), (expected[9].argmax(),))
        requests.release_all()
        assert requests.run(Step(parts[1:], hidden[:10])).tokens == result.tokens[1:]


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_our_products_give_the_same_bits_in_steps_of_any_size(kernels, kind, tmp_path):
    packed, plain = ggufs.random_llama(tmp_path, kind)
    ids = [token % 64 for token in IDS[:70]]
    found = logits(packed, ids, decoded=0)
    assert np.median(errors(logits(plain, ids, decoded=0), found)) < 0.05
    for step in (1, 2, 3, 5, 13) if kernels else ():
        assert np.array_equal(logits(packed, ids, decoded=0, step=step), found)
