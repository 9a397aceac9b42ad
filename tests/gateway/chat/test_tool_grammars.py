"""Strict and forced calls, which a grammar holds to the model's own format and to the function's schema."""

import json
import random

import pytest

from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.deltas import merge_deltas
from tests.support.tool_calls import (
    DEEPSEEK_TOKENS,
    DSML,
    FAMILIES,
    HELLO,
    answer,
    calls_of,
    grammar_of,
    new_choice,
    run,
    scripted,
    tokens_of,
    tool,
    xml_call,
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PROPERTIES = {"path": STRING, "mode": INTEGER, "text": STRING}
STRICT = [tool(PROPERTIES, ["path"], strict=True), tool({}, name="write_all", strict=True)]
FORCED = {"tools": [tool(PROPERTIES, ["path"])], "tool_choice": "required"}
NEW_FAMILIES = ["xml", "gemma", "harmony", "glm-4.5", "glm-4.7", "minimax", "dsml"]
OWN_SYNTAX = ["xml", "gemma"]
UNPADDED_TAGS = ["glm-4.5", "glm-4.7", "minimax", "dsml"]
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
DEFINITIONS = {
    "$defs": {"Node": NODE | {"required": ["next"], "additionalProperties": False}, "Unit": {"enum": ["C", "F", 'é"']}}
}
# A schema, values that fit it, and values that do not.
VALUES = {
    "enum": ({"$ref": "#/$defs/Unit", "description": "A unit."}, ["C", 'é"'], ["K", "CF"]),
    "range": ({"type": "integer", "minimum": 1, "maximum": 20}, [1, 20], [0, 21, 1.5, "a"]),
    "length": ({"type": "string", "minLength": 2, "maxLength": 3}, ["格\n", "abc"], ["a", "abcd"]),
    "short": ({"type": "string", "maxLength": 1}, ["", "a"], ["ab"]),
    "pattern": ({"type": "string", "pattern": r"^\d+/$|b"}, ["12/", "abc"], ["12/a", "a"]),
    "date": ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "today"]),
    "optional": ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, [True, None], [1, "a"]),
    "mixed": ({"anyOf": [{"const": "all"}, INTEGER]}, ["all", 3], ["some"]),
    "one or many": ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, ["a", [1, 2]], [["a"]]),
    "list": ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [["a"], ["", "b"]], [[], [1], [""] * 3]),
    "tuple": ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[], [1, "a"]], [["a"], [1, "", 1]]),
    "recursive": ({"$ref": "#/$defs/Node"}, [{"next": {"next": None}}], [{}, {"next": {"next": 1}}]),
    "record": ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a b": 1, "c": 2}], [{"a": "b"}]),
    "both": ({"allOf": [{"type": "number", "minimum": 0}, INTEGER]}, [0], [-1, 0.5]),
}
# As zod and pydantic write them: a schema, the keyword that cannot be enforced, and a value.
UNENFORCEABLE = {
    "lookahead": ({"type": "string", "pattern": "^(?!_)[a-z_]+$"}, "pattern", "a"),
    "record": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, "propertyNames", {"k": 1}),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, "uniqueItems", [1]),
    "path": ({"type": "string", "format": "path"}, "format", "/a"),
}


@pytest.mark.parametrize("name", NEW_FAMILIES)
@pytest.mark.parametrize("options", [FORCED, {"tools": STRICT}], ids=["forced", "strict"])
def test_c8_a_call_is_enforced_in_the_model_s_own_form(name, options):
    family, model, allows = FAMILIES[name], scripted(name), grammar_of(name, **options)
    arguments = {"path": " a\nb ", "mode": 7}
    (call,) = model.says(family.call("write", arguments), **options).message.tool_calls
    assert (json.loads(call.function.arguments), model.was_stopped) == (arguments, False)
    for wrong in [{}, {"path": "a", "mode": "high"}, {"path": "a", "unheard": 1}]:
        assert not allows(family.call("write", wrong))
    assert not allows(family.call("wrote", arguments))
    assert allows(family.before_text + "No need.") == (options is not FORCED)
    if options is not FORCED:
        assert allows(family.text_before_call.format("First this.") + family.call("write_all", {}))


@pytest.mark.parametrize("name", OWN_SYNTAX)
def test_c8_arguments_come_in_any_order_but_once_each(name):
    call, allows = FAMILIES[name].call, grammar_of(name, **FORCED)
    one = call("write", {"text": "b", "mode": 1, "path": "a"})
    assert allows(one)
    assert not allows(one.replace("text", "path"))
    two = one + ("\n" if name == "xml" else "") + one
    assert allows(two)
    assert not grammar_of(name, parallel_tool_calls=False, **FORCED)(two)


@pytest.mark.parametrize(
    ("name", "joint", "separator"),
    [
        ("glm-4.5", "", "\n"),
        ("glm-4.7", "", ""),
        ("minimax", "</minimax:tool_call><minimax:tool_call>\n", ""),
        ("dsml", f"</{DSML}tool_calls><{DSML}tool_calls>\n", ""),
        ("deepseek", DEEPSEEK_TOKENS[-1] + DEEPSEEK_TOKENS[0], ""),
    ],
)
def test_calls_follow_each_other_as_each_template_writes_them(name, joint, separator):
    one = FAMILIES[name].call("write", {"path": "a", "text": "b"})
    two = (one + separator + one).replace(joint, "")
    assert grammar_of(name, **FORCED)(two)
    assert not grammar_of(name, parallel_tool_calls=False, **FORCED)(two)
    assert calls_of(answer(name, two, **FORCED)) == [("write", {"text": "b", "path": "a"})] * 2


def test_nemotron_s_calls_are_one_list_between_its_tags():
    one = FAMILIES["nemotron"].call("write", {"path": "a", "text": "b"})
    two = (one + one).replace("]</TOOLCALL><TOOLCALL>[", ", ")
    allows, whole = grammar_of("nemotron", **FORCED), answer("nemotron", two, **FORCED)
    assert [allows(text) for text in (one, two, two.removesuffix("</TOOLCALL>"))] == [True, True, False]
    assert (whole.content, calls_of(whole)) == ("", [("write", {"text": "b", "path": "a"})] * 2)


@pytest.mark.parametrize("name", UNPADDED_TAGS)
def test_a_strict_value_between_tags_on_its_line_must_fit_its_schema_and_ends_at_the_first_closing_tag(name):
    tools = [tool({kind: schema for kind, (schema, _, _) in VALUES.items()} | PROPERTIES, strict=True, **DEFINITIONS)]
    call, allows = FAMILIES[name].call, grammar_of(name, tools=tools, tool_choice="required")
    for kind, (_, fitting, others) in VALUES.items():
        assert [value for value in fitting + others if allows(call("write", {kind: value}))] == fitting
    assert not allows(call("write", {"text": f"a</parameter></arg_value></{DSML}parameter> b"}))


def test_deepseek_v4_says_itself_whether_a_value_is_a_string():
    options = {"tools": [tool({"a": {"type": ["string", "integer", "array"]}, "b": INTEGER, "c": STRING})]}
    call, allows = FAMILIES["dsml"].call, grammar_of("dsml", tool_choice="required", **options)
    for arguments in ({"a": "7"}, {"a": 7}, {"a": "[1]"}, {"a": [1]}, {}):
        assert allows(call("write", arguments))
        assert calls_of(answer("dsml", call("write", arguments), **options)) == [("write", arguments)]
    assert [allows(call("write", wrong)) for wrong in ({"b": "7"}, {"c": 7})] == [False, False]
    assert not grammar_of("dsml", **FORCED)(call("write", {}))
    unsaid = call("write", {"b": "7", "c": "7"}).replace(' string="true"', "")
    assert calls_of(answer("dsml", unsaid, **options)) == [("write", {"b": 7, "c": "7"})]


def test_c8_json_is_not_the_form_of_a_model_that_writes_tags():
    assert not grammar_of("xml", **FORCED)(FAMILIES["hermes"].call("write", {"path": "a"}))


def test_c8_the_grammar_and_the_parser_agree_on_where_a_value_ends():
    allows = grammar_of("xml", **FORCED)
    call = xml_call("write", {"path": "a</parameter><parameter=mode>high"})
    assert allows(call)
    assert list(calls_of(answer("xml", call, **FORCED))[0][1]) == ["path"]
    for closing in ("</parameter>\n", "\n</parameter>"):
        assert not allows(xml_call("write", {"path": f"a{closing}<parameter=mode>\nhigh"}))


def test_c9_a_strict_call_without_its_opening_tag_is_checked_too():
    allows = grammar_of("xml", tools=STRICT)
    assert allows(xml_call("write", {"path": "a"}).replace("<tool_call>", "Now."))
    assert not allows(xml_call("write", {"mode": 1}).replace("<tool_call>", "Now."))
    assert allows("Calls begin with <function=write>, you know.")


def test_c10_gpt_oss_may_reason_first_and_name_the_recipient_first():
    allows = grammar_of("harmony", **FORCED)
    call = ' to=functions.write<|channel|>commentary json<|message|>{"path":"a"}'
    assert allows(call)
    assert allows(f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}")
    assert not allows(call.replace('"a"', "1"))


def test_mistral_may_write_its_own_id():
    assert grammar_of("mistral", **FORCED)(FAMILIES["mistral"].call("write", {"path": "a"}))


@pytest.mark.parametrize("name", OWN_SYNTAX)
@pytest.mark.parametrize("kind", VALUES)
def test_a_strict_value_must_fit_its_schema(name, kind):
    schema, fitting, others = VALUES[kind]
    tools = [tool({"a": schema}, ["a"], strict=True, **DEFINITIONS)]
    call, allows = FAMILIES[name].call, grammar_of(name, tools=tools)
    assert [value for value in fitting + others if allows(call("write", {"a": value}))] == fitting


@pytest.mark.parametrize("name", OWN_SYNTAX)
def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit(name):
    tools = [tool({kind: schema for kind, (schema, _, _) in VALUES.items()}, ["enum"], strict=True, **DEFINITIONS)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    fits_as_json = grammar_of("hermes", **options)  # where llguidance alone reads the schema, and keeps its order
    all_values = {kind: fitting[-1] for kind, (_, fitting, _) in VALUES.items()}
    likely = tokens_of(name, FAMILIES[name].call("write", all_values) + "<eos>")
    chance = random.Random(0)
    for _ in range(8):
        choice = new_choice(name, **options)
        tokens = random_answer(choice.sequence, likely, chance)
        ((_, arguments),) = calls_of(merge_deltas(run(choice, tokens))[0])
        in_order = {kind: arguments[kind] for kind in sorted(arguments, key=list(VALUES).index)}
        assert fits_as_json(FAMILIES["hermes"].call("write", in_order))


def random_answer(sequence, likely, chance):
    """Mostly follows the likely tokens, from wherever in them it can, so that free text comes to an end."""
    guide, tokens, at = sequence.guide, [], 0
    while not tokens or tokens[-1] not in sequence.stop_ids:
        allowed = [token for token in range(8 * len(guide.token_mask)) if guide.token_mask[token // 8] >> token % 8 & 1]
        if at == len(likely) or likely[at] not in allowed or chance.random() < 0.02:
            at = chance.choice([place for place, token in enumerate(likely) if token in allowed] or [None])
        tokens.append(chance.choice(allowed) if at is None else likely[at])
        at = 0 if at is None else at + 1
        assert guide.accept(tokens[-1]) is None
    return tokens


@pytest.mark.parametrize("name", ["hermes", *OWN_SYNTAX])
def test_c11_a_loose_tool_is_served_and_the_rest_of_its_schema_still_holds(name):
    properties = {kind: schema for kind, (schema, _, _) in UNENFORCEABLE.items()}
    values = {kind: value for kind, (_, _, value) in UNENFORCEABLE.items()}
    call, allows = FAMILIES[name].call, grammar_of(name, tools=[tool(properties, properties)], tool_choice="required")
    assert allows(call("write", values))
    assert not allows(call("write", values | {"set": ["a"]}))
    assert not allows(call("write", {"path": "/a"}))


@pytest.mark.parametrize("name", ["hermes", *OWN_SYNTAX])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Missing"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"pattern": "(^a|b$)"},
        {"type": ["string", "object"], "required": list(map(str, range(70)))},
    ],
)
def test_c11_a_loose_tool_is_served_whatever_its_schema(name, schema):
    allows = grammar_of(name, tools=[tool({"a": schema}, ["a"])], tool_choice="required")
    assert allows(FAMILIES[name].call("write", {"a": "a"}))


@pytest.mark.parametrize("kind", UNENFORCEABLE)
def test_c11_a_strict_tool_is_refused_with_the_field_at_fault(kind):
    schema, keyword, _ = UNENFORCEABLE[kind]
    tools = [*STRICT, tool({"fine": STRING, "odd": {"anyOf": [schema, {"type": "null"}]}}, name="other", strict=True)]
    response = scripted("xml").http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "tools")
    assert f" at other.parameters.properties.odd.anyOf[0].{keyword}: " in error["message"]
    assert "parse error" not in error["message"]


def test_c11_a_response_format_is_loose_only_if_it_says_so():
    def as_format(**strict):
        schema = {"properties": {kind: schema for kind, (schema, _, _) in UNENFORCEABLE.items()}}
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}

    allows = grammar_of("hermes", response_format=as_format(strict=False))
    assert (allows('{"set": [1]}'), allows('{"set": ["a"]}')) == (True, False)
    for strict in ({}, {"strict": True}):
        with pytest.raises(ApiError, match=r"at schema\.properties\.record\.propertyNames: "):
            new_choice("hermes", response_format=as_format(**strict))


def test_what_only_the_format_cannot_enforce_is_refused_by_name():
    tools = [tool({"a": {"type": "object", "minProperties": 1}}, strict=True)]
    with pytest.raises(ApiError, match=r"at write\.parameters\.properties\.a\.minProperties: "):
        new_choice("gemma", tools=tools)


@pytest.mark.slow
def test_a_schema_whose_alternatives_multiply_is_refused():
    either = {"anyOf": [{"title": "a"}, {"title": "b"}]}
    with pytest.raises(ApiError, match="takes too much"):
        new_choice("xml", tools=[tool({"a": {"allOf": [either] * 30}}, strict=True)])


def test_a_schema_applies_to_a_continued_message_as_a_whole():
    def options(text):
        schema = {"properties": {"a": {"const": "New York"}}}
        return {
            "messages": [*HELLO, {"role": "assistant", "content": text}],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        }

    allows = grammar_of("hermes", **options('{"a": "New'))
    assert (allows(' York"}'), allows('{"a": "New York"}')) == (True, False)
    with pytest.raises(ApiError, match="does not begin JSON that fits"):
        new_choice("hermes", **options("Sure"))
