"""A chat template's sandbox, and its limits of time, memory and size."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardwright.errors import ModelError
from shardwright.quantity import MIB
from shardwright_gateway.chat import render_process, sandbox
from shardwright_gateway.chat import template as templates
from shardwright_gateway.chat.template import MAX_PROMPT_BYTES, MAX_TEMPLATE_BYTES, ChatTemplate
from shardwright_gateway.errors import ApiError
from tests.support.clients import eventually


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "too much time"),
        ("{{ (9 + messages | length) ** (9 ** 9) }}", "too much time"),  # in one call of compiled code
        ("{{ 'a' * (10 ** 10 + messages | length) }}", "too much memory"),
        ("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "recursion"),
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_cannot_run_code_or_take_all_time_or_memory(monkeypatch, source, cause):
    template = ChatTemplate(source, {})
    monkeypatch.setattr(templates, "SECONDS", 0.2)
    with pytest.raises(ApiError, match=cause):
        template.render([])


def test_compiling_a_template_is_bounded_and_so_are_its_size_and_its_text(monkeypatch):
    repeating = ChatTemplate("{{ 'a' * size }}", {})
    assert len(repeating.render([], None, {"size": MAX_PROMPT_BYTES})) == MAX_PROMPT_BYTES
    with pytest.raises(ApiError, match="too much memory"):
        repeating.render([], None, {"size": MAX_PROMPT_BYTES + 1})
    assert len(ChatTemplate("a" * MAX_TEMPLATE_BYTES, {}).render([])) == MAX_TEMPLATE_BYTES
    with pytest.raises(ModelError, match=r"limit of 256\.0 KiB"):
        ChatTemplate("a" * (MAX_TEMPLATE_BYTES + 1), {})
    with pytest.raises(ModelError, match="recursion"):
        ChatTemplate("{{ " + "(" * 9999 + " }}", {})
    monkeypatch.setattr(templates, "SECONDS", 0.2)
    with pytest.raises(ModelError, match="too much time to compile"):
        ChatTemplate("{{ 9 | round(-999999999) }}", {})  # Jinja folds constants
    assert repeating.render([], None, {"size": 2}) == "aa"


def test_a_slow_template_holds_up_no_other_and_its_process_has_no_token_and_does_not_stay(monkeypatch):
    def started():
        return set(psutil.Process().children()) - before

    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(sandbox, "SPARE_SECONDS", 0.1)
    before, renderers = set(psutil.Process().children()), sandbox.Sandbox(render_process.__name__, 256 * MIB, 100)
    renderers.run(["", None], 9)
    (first,) = started()
    assert "HF_TOKEN" not in first.environ()
    first.suspend()
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(renderers.run, ["{{ a }}", {"a": 1}], 9) for _ in range(2)]
        eventually(lambda: any(job.done() for job in jobs), every=0.01)
        assert len(started()) == 2
        first.resume()
    assert [job.result() for job in jobs] == [{"text": "1"}] * 2
    eventually(lambda: len(started()) == 1)
