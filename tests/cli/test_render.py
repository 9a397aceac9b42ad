"""What the tables do with text from a cluster. tests/local/test_status_and_chat.py has the same for `status`."""

import json
from datetime import UTC, datetime

import pytest

from shardwright_cli.client.view import ModelView
from shardwright_cli.flags import Target
from shardwright_cli.render import picture, tables, terminal
from tests.support.manifests import ROOT

HOSTILE = "[red]\x1b[2J\x9b"
ESCAPED = r"[red]\x1b[2J\x9b"
NOW = datetime(2026, 1, 1, tzinfo=UTC)


def hostile_view():
    plan = json.loads((ROOT / "tests/stored/status-1.json").read_text())["plan"]
    plan["model"]["source"] += HOSTILE
    plan["excluded"] = [{"node": HOSTILE, "reason": HOSTILE}]
    plan["pipelines"][0]["shards"][0] |= {"node": HOSTILE, "resource": HOSTILE}
    event = {"time": NOW, "reason": HOSTILE, "message": HOSTILE}
    names = dict.fromkeys(["name", "namespace", "source", "reason"], HOSTILE)
    return ModelView.model_validate(names | {"ready": False, "plan": plan, "events": [event]})


@pytest.mark.parametrize(
    "show",
    [
        lambda console, view: tables.print_plan(console, view.plan),
        lambda console, view: console.print(picture.draw_list([view], with_namespaces=True)),
        lambda console, view: console.print(picture.draw_model(console, view, Target(), NOW)),
    ],
    ids=["plan", "list", "model"],
)
def test_control_characters_are_escaped(show, capsys):
    show(terminal.console(), hostile_view())
    printed = capsys.readouterr().out
    assert ESCAPED in printed
    assert printed.replace("\n", "").isprintable()
