"""Frames of every kind, ways to damage them, and certificates to send them with."""

import struct

import numpy as np
from hypothesis import strategies as st

from shardwright.api.spec import Precision
from shardwright.protocol import frames, wire
from shardwright.protocol.drafts import Draft, DraftParams
from shardwright.protocol.sampling_params import LogitsParams, Penalties, SamplingParams
from shardwright.runtime.tls import Credentials
from shardwright_operator.certificates import issue

_ROWS = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
_LOGITS_PARAMS = LogitsParams(2, 0, (5, 6, 7), Penalties(0.5, 0.5, 1.1), ((9, 2.0),), 2, b"\xff" * 32).pack()
DRAFT = Draft(1, 4, (9, 10), (7, 0), 0.25)
DRAFT_PARAMS = DraftParams(0, (8,), 3, 2, 0.25, 0.125, 0.75)
STEP = frames.Step(
    (
        frames.BatchEntry(1, 0, 3, 2, SamplingParams(0.7, 0.9, 5, 40, 0.1), logits_params=_LOGITS_PARAMS),
        frames.BatchEntry(2, 0, 1, 1, draft_params=DRAFT_PARAMS),
    ),
    np.array([[5], [6], [7], [8]], np.int32),
)
FRAMES = [
    frames.Hello(role=1, to="a/b", session="s"),
    frames.Welcome(),
    frames.Refusal("nö"),
    frames.Ping(),
    STEP,
    frames.Step((frames.BatchEntry(1, 0, 3),), _ROWS),
    frames.StepResult(
        ((), (7, 8)), {1: [frames.TokenLogprobs(-0.5, ()), frames.TokenLogprobs(-2, ((3, -1), (8, -2)))]}
    ),
    frames.StepResult(((7,),), drafts=(DRAFT,)),
    DRAFT,
    frames.Release(1, keep=True),
    frames.SharePrefix(8, 1, 3),
    frames.Reserve(8, 192, 500, 2**60),
    frames.SaveCheckpoint(9, 1, 1, True),
    frames.Trim(1, 1),
    frames.CopySlot(0, 1, 64),
    frames.Loading(2**40, 0),
    frames.RankStep(_ROWS, (frames.PlacedEntry(63, 2, 0, (4, 1)), frames.PlacedEntry(0, 1, 1, (2,))), ((1, 3),)),
    frames.RankStep(_ROWS),
    frames.PartialSum(b"1234"),
]
_EXTREMES = [b"\0" * 8, b"\xff", b"\xff" * 4, b"\xff\xff\xff\x7f", struct.pack("<f", np.nan), struct.pack("<d", np.inf)]


def encoded(epoch=1):
    return st.builds(wire.encode, st.sampled_from(FRAMES), st.just(epoch), st.sampled_from(Precision))


@st.composite
def damaged(draw, frames):
    """Overwrite, put in or cut out bytes. The length is mostly set right again, so that the body is looked at."""
    data, random = bytearray(draw(frames)), draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        at, noise = random.randrange(len(data) + 1), random.choice([*_EXTREMES, b"", *[random.randbytes(1)] * 6])
        data[at : at + random.choice([len(noise)] * 6 + [0, 5, len(data)])] = noise
    data = data.ljust(wire.HEADER.size)
    if random.random() < 0.95:
        struct.pack_into("<I", data, wire.HEADER.size - 4, len(data) - wire.HEADER.size)
    return bytes(data)


def credentials_in(folder):
    folder.mkdir()
    for name, text in issue("uid").items():
        (folder / name).write_text(text)
    return Credentials(folder)
