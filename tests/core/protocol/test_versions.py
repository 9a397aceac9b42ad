"""What members of different versions send each other during an upgrade. The stored samples are the first release's."""

import json

import numpy as np
import pytest

from shardwright.api.spec import Quantization
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Assignment, ShownStatus
from shardwright.protocol.sampling_params import SamplingParams
from tests.support.manifests import ROOT

SAVED = json.loads((ROOT / "tests/stored/assignment-1.json").read_text())
RECORDED = json.loads((ROOT / "tests/stored/frames-4.json").read_text())
ENTRIES = (
    frames.BatchEntry(1, 0, 3, 2, SamplingParams(0.5, 0.75, 5, 40, 0.125), logits_params=b"abc"),
    frames.BatchEntry(2, 9, 1, 1),
)
FRAMES = {
    "hello": frames.Hello(role=frames.LinkRole.STEPS, to="uid/a", session="s"),
    "welcome": frames.Welcome(),
    "step": frames.Step(ENTRIES, np.array([[5], [6], [7], [8]], np.int32)),
    "result": frames.StepResult(((7, 8), (9,)), {1: [frames.TokenLogprobs(-0.5, ((3, -1.0),))]}),
    "release": frames.Release(1, keep=True),
    "share": frames.SharePrefix(8, 1, 3),
}


def leaves(value, path=()):
    """Yields each value in JSON with its path. A null is the same as no value."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    elif value is not None:
        yield path, value


def strict_sections(assignment):
    return [assignment["timeouts"], assignment["faultTolerance"], assignment["standing"]["quantization"]]


def test_a_saved_assignment_of_the_first_release_is_read_whole():
    assert dict(leaves(SAVED)).items() <= dict(leaves(Assignment.model_validate(SAVED).to_json())).items()


def test_an_assignment_has_no_field_that_members_of_the_first_release_refuse():
    standing = ShownStatus(quantization=Quantization(cache="Int8"))
    assignment = Assignment.model_validate(SAVED).model_copy(update={"standing": standing})
    for sent in (assignment.to_json(), json.loads(assignment.model_dump_json(by_alias=True))):
        assert list(map(set, strict_sections(sent))) == list(map(set, strict_sections(SAVED)))


def test_what_a_later_operator_adds_to_an_assignment_is_ignored():
    later = json.loads(json.dumps(SAVED))
    for part in (later, later["plans"][0], *strict_sections(later)):
        part["addedLater"] = {"a": 1}
    assert Assignment.model_validate_json(json.dumps(later)) == Assignment.model_validate(SAVED)


@pytest.mark.parametrize("name", FRAMES)
def test_frames_of_the_previous_protocol_are_written_and_read_as_it_does(name):
    recorded = bytes.fromhex(RECORDED[name])
    assert wire.encode(FRAMES[name], 1, version=wire.PREVIOUS_VERSION) == recorded
    header, body = recorded[: wire.HEADER.size], recorded[wire.HEADER.size :]
    decoded = wire.decode_body(wire.decode_header(header)[0], body, wire.version_of(header))
    assert wire.encode(decoded, 1) == wire.encode(FRAMES[name], 1)
