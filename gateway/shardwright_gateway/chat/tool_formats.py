"""The format in which each family of models writes tool calls."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwright.api.spec import ToolFormatName


class ParameterTags(NamedTuple):
    """The tags around each argument.

    An argument is `opening + key + after_key + padding + value + padding + closing + ending`.
    """

    opening: str
    after_key: str
    closing: str
    padding: str = ""  # a newline, if the value has lines of its own
    ending: str = "\n"
    after_json_key: str = ""  # in place of `after_key` before JSON, if the format tells that from a string
    in_place_of_none: str = ""  # what the model may write if there are no arguments


@dataclass(frozen=True)
class ToolFormat:
    """One family's way of writing tool calls, from which both the parser and the grammar are made.

    The calls are `trigger + list_start + separator.join(calls) + list_end`, and each call is
    `before_name + name + before_arguments + arguments + after_arguments`.
    The arguments are a JSON object, unless the format has `tags` or a `quote`.
    """

    trigger: str
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = None  # with None, there is only one call
    list_start: str = ""
    list_end: str = ""
    before_id: str = ""  # the model may write this and an id of its own after the name
    tags: ParameterTags | None = None
    quote: str = ""  # it stands around strings, which have no escapes, and keys have no quotes
    stop_token: str = ""  # it ends an answer that has calls
    # Further ways to write all that comes before the arguments, each as the texts before and after the name.
    other_headers: tuple[tuple[str, str], ...] = ()
    needs_trigger: bool = True
    is_prompted: bool = False  # the template knows no tools, so they are described in the text of the messages

    @property
    def markers(self) -> str:
        around_name = self.trigger + self.before_name + self.before_id + self.before_arguments
        around_values = "".join(self.tags or ()) + self.quote
        return around_name + around_values + self.after_arguments + self.list_end + self.stop_token

    @property
    def has_json_envelope(self) -> bool:
        """This is true if the name and the arguments are two members of one JSON object."""
        return "{" in self.before_name

    @property
    def bare_opening(self) -> str:
        """This is the tag that begins a call in the middle of text, if the model leaves out the trigger."""
        return self.before_name.strip() if self.tags else ""


QWEN = ToolFormat(
    "<tool_call>", before_name='\n{"name": "', after_arguments="}\n</tool_call>", separator="\n<tool_call>"
)
QWEN_XML = replace(
    QWEN,
    before_name="\n<function=",
    before_arguments=">\n",
    after_arguments="</function>\n</tool_call>",
    tags=ParameterTags("<parameter=", ">", "</parameter>", padding="\n"),
)
GLM_45 = ToolFormat(
    "<tool_call>",
    before_name="",
    before_arguments="\n",
    after_arguments="</tool_call>",
    separator="\n<tool_call>",
    tags=ParameterTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
)
GLM_47 = replace(
    GLM_45,
    before_arguments="",
    separator="<tool_call>",
    tags=ParameterTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", ending=""),
)
DEEPSEEK_31 = ToolFormat(
    "<\uff5ctool▁calls▁begin\uff5c>",
    before_name="<\uff5ctool▁call▁begin\uff5c>",
    before_arguments="<\uff5ctool▁sep\uff5c>",
    after_arguments="<\uff5ctool▁call▁end\uff5c>",
    separator="",
    list_end="<\uff5ctool▁calls▁end\uff5c>",
)
MINIMAX = ToolFormat(
    "<minimax:tool_call>",
    before_name='<invoke name="',
    before_arguments='">\n',
    after_arguments="</invoke>\n",
    separator="",
    list_start="\n",
    list_end="</minimax:tool_call>",
    tags=ParameterTags('<parameter name="', '">', "</parameter>"),
)
DSML = "\uff5cDSML\uff5c"  # one token, which stands in each tag
DEEPSEEK_4 = ToolFormat(
    f"<{DSML}tool_calls>",
    before_name=f'<{DSML}invoke name="',
    before_arguments='">\n',
    after_arguments=f"</{DSML}invoke>\n",
    separator="",
    list_start="\n",
    list_end=f"</{DSML}tool_calls>",
    tags=ParameterTags(
        f'<{DSML}parameter name="',
        '" string="true">',
        f"</{DSML}parameter>",
        after_json_key='" string="false">',
        in_place_of_none="\n",
    ),
)
LLAMA = ToolFormat("<|python_tag|>", before_arguments='", "parameters": ', needs_trigger=False)
MISTRAL = ToolFormat("[TOOL_CALLS]", separator=", ", list_start="[", list_end="]")
GRANITE = replace(MISTRAL, trigger="<|tool_call|>")
NEMOTRON = replace(MISTRAL, trigger="<TOOLCALL>", list_end="]</TOOLCALL>")
MISTRAL_NAMED = ToolFormat(
    "[TOOL_CALLS]",
    before_name="",
    before_id="[CALL_ID]",
    before_arguments="[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
)
GEMMA = ToolFormat(
    "<|tool_call>",
    before_name="call:",
    before_arguments="",
    after_arguments="<tool_call|>",
    separator="<|tool_call>",
    quote='<|"|>',
    stop_token="<|tool_response>",
)
# A call is a message with a recipient, which stands before or after its channel. The reader of channels hands it to the
# tool parser with this first header, whichever the model wrote.
HARMONY = ToolFormat(
    "<|channel|>commentary to=functions.",
    before_name="",
    before_arguments=" <|constrain|>json<|message|>",
    after_arguments="",
    stop_token="<|call|>",
    other_headers=(
        ("<|channel|>commentary to=functions.", " json<|message|>"),
        ("<|channel|>commentary to=functions.", "<|message|>"),
        (" to=functions.", "<|channel|>commentary <|constrain|>json<|message|>"),
        (" to=functions.", "<|channel|>commentary json<|message|>"),
        (" to=functions.", "<|channel|>commentary<|message|>"),
    ),
)
PROMPTED = replace(QWEN, is_prompted=True)

BY_NAME: dict[str, ToolFormat] = {
    ToolFormatName.HERMES: QWEN,
    ToolFormatName.QWEN_XML: QWEN_XML,
    ToolFormatName.LLAMA: LLAMA,
    ToolFormatName.MISTRAL: MISTRAL,
    ToolFormatName.MISTRAL_NAMED: MISTRAL_NAMED,
    ToolFormatName.GEMMA: GEMMA,
    ToolFormatName.HARMONY: HARMONY,
    ToolFormatName.GLM_45: GLM_45,
    ToolFormatName.GLM_47: GLM_47,
    ToolFormatName.DEEPSEEK_31: DEEPSEEK_31,
    ToolFormatName.DEEPSEEK_4: DEEPSEEK_4,
    ToolFormatName.MINIMAX: MINIMAX,
    ToolFormatName.GRANITE: GRANITE,
    ToolFormatName.NEMOTRON: NEMOTRON,
    ToolFormatName.PROMPTED: PROMPTED,
}
# Each is keyed by the texts that give it away in a chat template. The first that is found counts.
_FORMATS = {
    (DSML, "tool_calls>"): DEEPSEEK_4,
    ("<|channel|>",): HARMONY,
    ("<|tool_call>",): GEMMA,
    ("<function=", "<parameter="): QWEN_XML,
    ("</arg_key><arg_value>",): GLM_47,
    ("<arg_key>",): GLM_45,
    ("<minimax:tool_call>", "<invoke name="): MINIMAX,
    ("<tool_call>",): QWEN,
    ("<|tool_call|>", "<|start_of_role|>"): GRANITE,
    ("<TOOLCALL>",): NEMOTRON,
    ("[ARGS]",): MISTRAL_NAMED,
    ("[TOOL_CALLS]",): MISTRAL,
    ("<|start_header_id|>",): LLAMA,
}


def detect_tool_format(template: str, variables: set[str]) -> ToolFormat | None:
    """Returns the template's format, or None if it takes tools in a way that is not known here."""
    # DeepSeek V3 and R1 have the same markers, around a call of another form with a block of code in it.
    if DEEPSEEK_31.before_arguments in template and "```json" not in template:
        return DEEPSEEK_31
    if "tools" not in variables:
        return PROMPTED
    return next((found for signs, found in _FORMATS.items() if all(sign in template for sign in signs)), None)
