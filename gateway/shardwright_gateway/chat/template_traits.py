"""What a chat template does with each shape of history, found out by rendering small chats with it.

Templates refuse some shapes and silently drop others, and there are too many variants to know by name. So each message
of a trial has a word of its own, and a shape is taken if all the words come out in order. Each trial runs at most once.
"""

from collections.abc import Callable
from functools import cached_property

from shardwright.records import Json

# It takes messages, tools and settings and whether to skip the check of alternation, and gives None for a refusal.
TrialRenderer = Callable[[list[Json], list[Json] | None, Json, bool], str | None]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_BLOCK = "content"  # in place of a key: the reasoning is a block of the content, as for Ministral
_USUAL_EFFORTS = ("low", "medium", "high")
_WORD = "zq{}qz"
_THOUGHT = _WORD.format("thought")
_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}


class TemplateTraits:
    """The traits of one template, either in chats that offer tools or in chats that do not.

    A shape has a letter for each message: system, user, assistant, an assistant's call, and a tool's result.
    """

    def __init__(self, render: TrialRenderer, literals: frozenset[str], has_tools: bool) -> None:
        self._renderer = render
        self._literals = literals
        self._has_tools = has_tools

    @cached_property
    def no_tools(self) -> list[Json] | None:
        """What `tools` is when there are none. It is None in transformers, but some templates loop over it."""
        refuses_none = self._renderer(_chat("u"), None, {}, False) is None
        return [] if refuses_none else None

    @cached_property
    def takes_system(self) -> bool:
        return self._takes("su")

    @cached_property
    def takes_two_systems(self) -> bool:
        return self._takes("ssu") and self._keeps_role("ssu", "suu")

    @cached_property
    def takes_late_system(self) -> bool:
        return all(map(self._takes, ("uasu", "usu", "uaus", "usau")))

    @cached_property
    def takes_system_after_result(self) -> bool:
        return self._takes("ucts")

    @cached_property
    def shows_system_only_before_user(self) -> bool:
        """Older Mistral templates write it into the last message, and only if that is a user's."""
        text = self._render(_chat("suau"))
        return _in_order(text, [2, 0, 3]) and not _in_order(self._render(_chat("sua")), [0])

    @cached_property
    def moves_tools(self) -> bool:
        """Older Mistral templates write them before the last message of a user."""
        return _in_order(self._render(_chat("uau")), [1, "tool"])

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._takes("au") and self._keeps_role("au", "uu")

    @cached_property
    def takes_no_user(self) -> bool:
        """Mistral's templates write the tools before a user's message, and so not at all without one."""
        shows_tools = [_in_order(self._render(_chat(shape)), ["tool"]) for shape in ("s", "su")]
        return self._takes("s") and shows_tools[0] == shows_tools[1]

    @cached_property
    def takes_two_users(self) -> bool:
        return self._takes("uu")

    @cached_property
    def takes_two_assistants(self) -> bool:
        return self._takes("uaau")

    @cached_property
    def takes_empty_assistant(self) -> bool:
        chat = _chat("uau")
        chat[1]["content"] = ""
        return self._render(chat) is not None

    @cached_property
    def takes_calls(self) -> bool:
        return self._takes("uct")

    @cached_property
    def takes_parallel_calls(self) -> bool:
        user, first, second, *results = _chat("ucctt")
        first["tool_calls"] += second["tool_calls"]
        results[0]["tool_call_id"] = first["tool_calls"][0]["id"]
        text = self._render([user, first, *results])
        return self._is_opaque or (_in_order(text, [1, 2, 4]) and _in_order(text, [1, 3, 4]))

    @cached_property
    def takes_result_without_call(self) -> bool:
        return self._takes("ut") and self._takes("uat")

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._takes("uctu")

    @cached_property
    def takes_text_with_call(self) -> bool:
        return self._is_opaque or _in_order(self._render(_call_with(content=_WORD.format("text"))), ["text", 2])

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Gemma 4 does, and ends the model's turn there, so that the prompt leaves it no turn to answer in."""
        return _in_order(self._render(_call_with(content=_WORD.format("text"))), [2, "text"])

    @cached_property
    def takes_text_before_call(self) -> bool:
        return self._takes("uacta")

    @cached_property
    def takes_text_with_reasoning(self) -> bool:
        """Whether a message with a call may have both."""
        if self.reasoning_key in (None, THINKING_BLOCK):
            return True
        return self._render(_call_with(content="text", **{self.reasoning_key: _THOUGHT})) is not None

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        return self._render_as_given(_chat("uct"), self._tools(), {}) is None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template reads an assistant's reasoning, or None if it would refuse any."""
        keys = ("reasoning_content", "thinking", "reasoning")
        forms: Json = dict.fromkeys(keys, _THOUGHT)
        forms[THINKING_BLOCK] = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": ""}]
        for key, value in forms.items():
            text = self._render(_call_with(**{key: value})) or ""
            if _THOUGHT in text and (key != THINKING_BLOCK or "'thinking'" not in text):  # not the list, printed
                return key
        user, assistant = _chat("ua")
        return None if self._render([user, assistant | {keys[0]: _THOUGHT}]) is None else keys[0]

    @cached_property
    def efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that it knows. One that takes any word is given only those that it names."""

        def prompt(effort: str) -> str | None:
            return self._render(_chat("u"), {"reasoning_effort": effort, "enable_thinking": True})

        if prompt("unheard-of") is None:
            return tuple(effort for effort in EFFORTS if prompt(effort) is not None)
        named = {effort: prompt(effort) for effort in EFFORTS if effort in self._literals}
        # GLM-5 takes any effort that it does not name for its highest.
        usual = [effort for effort in _USUAL_EFFORTS if prompt(effort) not in named.values()]
        return tuple(effort for effort in EFFORTS if effort in named or effort in usual)

    @cached_property
    def shows_whole_schemas(self) -> bool:
        """Some templates write schemas in a notation of their own, from only the keywords that they know."""
        choice = {"anyOf": [{"type": "string", "enum": [_WORD.format(0)]}, {"type": "null"}]}
        definitions = {"B": {"type": "string", "enum": [_WORD.format(1)]}}
        return self._shows_parameters({"a": choice, "b": {"$ref": "#/$defs/B"}}, {"$defs": definitions})

    @cached_property
    def takes_null_type(self) -> bool:
        return (
            self._render_as_given(_chat("u"), [_tool({"properties": {"a": {"type": ["string", "null"]}}})], {})
            is not None
        )

    @cached_property
    def shows_parameters_named_as_keywords(self) -> bool:
        """Gemma 4's template leaves out a parameter whose name is `description` or `type`."""
        names = ("description", "type")
        properties = {name: {"type": "string", "description": _WORD.format(at)} for at, name in enumerate(names)}
        return self._shows_parameters(properties, {})

    @cached_property
    def _is_opaque(self) -> bool:
        """If even the plainest chat does not come out, trials say nothing, and histories are left as they are."""
        return not _in_order(self._render_as_given(_chat("uau"), self._tools(), {}), [0, 1, 2])

    def _takes(self, shape: str) -> bool:
        return self._is_opaque or _in_order(self._render(_chat(shape)), list(range(len(shape))))

    def _keeps_role(self, shape: str, as_user: str) -> bool:
        """Llama 3 puts tools in the first message after the system's, and takes that for a user's whatever it is."""
        if self._is_opaque or not self._has_tools:
            return True
        return self._render(_chat(shape)) != self._render(_chat(as_user))

    def _shows_parameters(self, properties: Json, others: Json) -> bool:
        text = self._render_as_given(_chat("u"), [_tool({"properties": properties, **others})], {})
        return all(_in_order(text, [word]) for word in (0, 1))

    def _tools(self) -> list[Json] | None:
        if not self._has_tools:
            return self.no_tools
        return [_tool({"properties": {"a": {"type": "string", "description": "A text."}}, "required": ["a"]})]

    def _render(self, chat: list[Json], settings: Json | None = None) -> str | None:
        for message in chat:
            for call in message.get("tool_calls", []):
                if self.wants_arguments_as_text:
                    call["function"]["arguments"] = str(call["function"]["arguments"]).replace("'", '"')
        return self._render_as_given(chat, self._tools(), settings or {})

    def _render_as_given(self, chat: list[Json], tools: list[Json] | None, settings: Json) -> str | None:
        return self._renderer(chat, tools, settings, uses_tools(chat))


def has_calls(messages: list[Json]) -> bool:
    return any("tool_calls" in message for message in messages)


def uses_tools(messages: list[Json]) -> bool:
    return has_calls(messages) or any(message["role"] == "tool" for message in messages)


def _chat(shape: str) -> list[Json]:
    chat = []
    call_id = "000000000"
    for index, letter in enumerate(shape):
        message: Json = {"role": _ROLES[letter], "content": _WORD.format(index)}
        if letter == "c":
            call_id = f"{index:09}"
            function = {"name": "f", "arguments": {"a": message["content"]}}
            message |= {"content": "", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        elif letter == "t":
            message["tool_call_id"] = call_id
        chat.append(message)
    return chat


def _call_with(**fields: object) -> list[Json]:
    user, call, result = _chat("uct")
    return [user, call | fields, result]


def _tool(parameters: Json) -> Json:
    function = {"name": "f", "description": _WORD.format("tool"), "parameters": {"type": "object", **parameters}}
    return {"type": "function", "function": function}


def _in_order(text: str | None, words: list[int | str]) -> bool:
    positions = [(text or "").find(_WORD.format(word)) for word in words]
    return -1 not in positions and positions == sorted(positions)
