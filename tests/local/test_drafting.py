"""A draft model in real workers: its load, its failure, and the loss of the worker that holds it."""

import shutil

import pytest

from shardwright.api.plan import ModelRef, PlannedDraft
from tests.support import tiny
from tests.support.clients import eventually
from tests.support.members import plan_of, slow_device

ACCEPTED = 'draft_tokens_total{outcome="accepted",proposer="model"}'


@pytest.mark.slow
def test_the_text_is_the_same_before_a_draft_model_loads_with_it_and_after_its_worker_is_killed(members, tmp_path):
    folder, draft_folder = tmp_path / "model", tmp_path / "draft"
    folder.mkdir()
    plan = plan_of(ModelRef(source=f"file://{tiny.write(folder)}"), 1, context=4096, a=(0, 2), b=(2, 4))
    draft = ModelRef(source=f"file://{draft_folder}")
    planned = PlannedDraft(model=draft, layers=4, weights="Full", max_seq_len=512, memory_bytes=0)
    assignment = members.assignment(plan.model_copy(update={"draft": planned}), prefix_reuse=False)
    members["a"].start(assignment, **slow_device(0.005))
    last, gateway = members["b"].start(assignment), members["gateway"].start(assignment)
    gateway.wait_for_epoch(1)

    def answer(tokens=150):
        options = {"max_tokens": tokens, "temperature": 1, "seed": 1, "extra_body": {"ignore_eos": True}}
        return (chunk.choices[0].text for chunk in gateway.client.complete([1, 2, 3], stream=True, **options))

    problem = eventually(lambda: last.report().get("draftProblem"))
    assert f"served without its draft model file://{draft_folder}" in problem["message"]
    expected = "".join(answer())
    assert gateway.client.metric(ACCEPTED) == 0

    shutil.copytree(folder, tmp_path / "copy").rename(draft_folder)
    eventually(lambda: not last.report().get("draftProblem"), 120)
    assert "".join(answer()) == expected
    assert gateway.client.metric(ACCEPTED) > 0

    stream = answer(4000)
    text = "".join(next(stream) for _ in range(20))
    last.kill()
    last.start()
    eventually(gateway.client.resumed)
    while len(text) < len(expected):
        text += next(stream)
    assert text.startswith(expected)
