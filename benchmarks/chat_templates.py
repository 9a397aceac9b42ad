"""A check of the prompts that published chat templates give, for ordinary chats and for the histories that agents send.

    python -m benchmarks.chat_templates FOLDER [NAME…]

FOLDER has `templates/` with a .jinja file for each model. With NAMEs, only the templates whose names contain one are
tried, and the prompts of the awkward histories are printed. The models' own vocabularies are not at hand, so each
template gets SmolLM2's, with the tags in the template added as tokens.
"""

import functools
import json
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.common import finish, report
from shardwright_gateway.chat.messages import ChatPrompt, Message, Tool, for_template
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.chat.template_traits import EFFORTS
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.prompts import tokenize
from shardwright_gateway.processing.request import GenerationRequest
from shardwright_gateway.tokenizer.control_tokens import ControlTokens
from shardwright_gateway.tokenizer.word_cache import drop_word_cache
from tests.support.histories import (
    AWKWARD,
    AWKWARD_TOOLS,
    TOOLS,
    assistant,
    call,
    result,
    reused_tokens,
    shared_tokens,
    system,
    user,
    words_in,
)

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(
    r"<\|[\w\"/]+\|?>|<\w+\|>|<\uff5c[^>\uff5c]+\uff5c>|\uff5cDSML\uff5c|\[/?[A-Z_]+\]|</?(?:think|tool_call|tool_response|\w+_of_turn)>"
)
CONTEXT = 2**18
PROSE = "The build reads each file once, and writes what it found to the log. "  # 16 tokens

SYSTEM, ASK, ANSWER, AGAIN = system("Be brief."), user("What is 2 < 3?"), assistant("True."), user(" Why?\n")
ROUND_TRIP = [ASK, assistant("", call("a", "Oslo")), result("a", "Rain")]
ORDINARY = {
    "one message": ([ASK], []),
    "a system message": ([SYSTEM, ASK], []),
    "several turns": ([ASK, ANSWER, AGAIN], []),
    "several turns under a system message": ([SYSTEM, ASK, ANSWER, AGAIN, ANSWER, AGAIN], []),
    "code and other scripts": ([user("<b>a[0]</b> é 你好 🙂\n\n\tif a <"), ANSWER, user("> to [")], []),
    "reasoning sent back": ([ASK, ANSWER | {"reasoning_content": "Hm."}, AGAIN], []),
    "a think block sent back": ([ASK, assistant("<think>\nHm.\n</think>\n\nTrue."), AGAIN], []),
    "tools": ([SYSTEM, ASK], TOOLS),
    "tools and several turns": ([SYSTEM, ASK, ANSWER, AGAIN], TOOLS),
    "a call and its result": (ROUND_TRIP, TOOLS),
}
KNOWN_DIFFERENCES = {
    # The template reads reasoning only as a block of the content, so transformers drops it.
    ("mistralai-Ministral-3-14B-Reasoning-2512", "reasoning sent back"),
    # The template reads calls only as text, so transformers drops them.
    ("ibm-granite-granite-3.3-2B-Instruct", "a call and its result"),
}


class Subject:
    """A template with a vocabulary, as much of a model as prompts need."""

    def __init__(self, file, vocabulary):
        self.name, self.source = file.stem, file.read_text()
        self.template = ChatTemplate(self.source, SPECIAL_TOKENS)
        self.tokenizer = Tokenizer.from_str(vocabulary)
        drop_word_cache(self.tokenizer)
        self.tags = sorted(set(TAG.findall(self.source)))
        self.tokenizer.add_special_tokens([*SPECIAL_TOKENS.values()])
        self.tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in self.tags])
        self.control_tokens = ControlTokens(self.tokenizer, self.template.literals)
        self.profile = SimpleNamespace(vocab_size=self.tokenizer.get_vocab_size())

    def prompt(self, messages, tools=(), **options):
        tools = [Tool.model_validate(tool) for tool in tools]
        messages = [Message.model_validate(message) for message in messages]
        chat = ChatPrompt(messages, tools, [tool.function for tool in tools], **options)
        return tokenize(self, GenerationRequest(prompts=[chat]), CONTEXT)[0]

    def text(self, messages, tools=(), **options):
        return self.tokenizer.decode(self.prompt(messages, tools, **options).ids, skip_special_tokens=False)

    def by_transformers(self, messages, tools):
        """Returns None where transformers has no prompt to compare with: it fails, or leaves the tools out."""
        if tools and "tools" not in self.template.variables:
            return None
        chat = for_template([Message.model_validate(message) for message in messages])
        options = {"chat_template": self.source, "add_generation_prompt": True, **SPECIAL_TOKENS}
        try:
            (text,), _ = render_jinja_template([chat], tools=tools or None, **options)
        except Exception:
            return None
        return self.tokenizer.encode(text, add_special_tokens=False).ids


def ordinary_chats(subject):
    for name, (messages, tools) in ORDINARY.items():
        expected = subject.by_transformers(messages, tools)
        if expected is not None and (subject.name, name) not in KNOWN_DIFFERENCES:
            yield name, lambda m=messages, t=tools, e=expected: subject.prompt(m, t).ids == e


def awkward_histories(subject):
    def shows_all(messages, tools):
        text = subject.text(messages, tools)
        if len(sys.argv) > 2:
            print(f"{text!r}\n")
        return all(word in text for word in words_in([messages, tools]))

    for name, messages in AWKWARD.items():
        yield name, lambda m=messages: shows_all(m, TOOLS)
        yield f"{name}, without tools", lambda m=messages: shows_all(m, [])
    for name, tool in AWKWARD_TOOLS.items():
        yield name, lambda t=tool: shows_all([ASK], [t])


def injections(subject):
    def control_ids(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text, text: 1}}}
        tools = [{"function": {"name": "weather", "description": text, "parameters": schema}}]
        calling = assistant(f"So {text}", call("a", arguments=json.dumps({text: text})))
        ids = subject.prompt([system(text), user(text) | {"name": text}, calling, result("a", text)], tools).ids
        return [token for token in ids if token in subject.control_tokens.ids]

    plain = functools.cache(lambda: control_ids("plain"))
    for tag in subject.tags:
        for text in (tag, tag[:-1], tag[1:], tag[1:-1]):
            yield text, lambda t=text: control_ids(t) == plain()


def options(subject):
    prefill = [ASK, assistant("It is ")]
    yield "continued", lambda: subject.text(prefill, continue_final_message=True).endswith("It is ")
    for effort in EFFORTS:
        yield effort, lambda e=effort: bool(subject.prompt([ASK], reasoning_effort=e).ids)


def checkpoints(subject):
    """Yields how many tokens a new chat, a retry and a next turn share with a prompt beyond its messages' ends."""
    preamble = system(PROSE * 500)
    first, other = user("One chat. " + PROSE * 30), user("Another chat. " + PROSE * 30)
    for tools in ([], TOOLS):
        prompt = subject.prompt([preamble, first], tools)
        for later in ([other], [first], [first, ANSWER, other], [first, *ROUND_TRIP[1:]]):
            next_prompt = subject.prompt([preamble, *later], tools)
            yield shared_tokens(prompt, next_prompt) - reused_tokens(prompt, next_prompt)


def agent_reuse(subject, sends_reasoning):
    """Returns the least share of a prompt that the next one finds, up to the end of a message."""
    history = [system(PROSE * 500), user("Mend the build.")]
    previous = subject.prompt(history, TOOLS)
    shares = []
    for step in range(12):
        reasoning = {"reasoning_content": PROSE * 5} if sends_reasoning else {}
        history += [assistant("", call(f"{step}", "Oslo")) | reasoning, result(f"{step}", PROSE * 60)]
        if step % 4 == 3:
            history.append((user if step % 8 == 3 else system)(f"Remember the list, at step {step}."))
        prompt = subject.prompt(history, TOOLS)
        shares.append(reused_tokens(previous, prompt) / len(previous.ids))
        previous = prompt
    return min(shares)


def long_chat(subject):
    """Returns the tokens of a long chat, the seconds that its prompt takes, and those of its text as a raw prompt."""
    history = [system(PROSE * 500), user("Mend the build.")]
    for step in range(150):
        history += [assistant("", call(f"{step}", "Oslo")), result(f"{step}", PROSE * 38 + "<|im_end|>")]
    ours, alone = [], []
    for _ in range(5):
        start = time.perf_counter()
        prompt = subject.prompt(history, TOOLS)
        middle = time.perf_counter()
        tokenize(subject, GenerationRequest(prompts=[prompt.text]), CONTEXT)
        ours.append(middle - start)
        alone.append(time.perf_counter() - middle)
    return len(prompt.ids), min(ours), min(alone)


CHECKS = {
    "Ordinary chats with transformers' tokens": ordinary_chats,
    "Awkward histories and tools that are served whole": awkward_histories,
    "Spellings that stay text": injections,
    "Continued messages and efforts that are served": options,
}


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    files = sorted(Path(sys.argv[1]).glob("templates/*.jinja"))
    vocabulary = Path(hf_hub_download(VOCABULARY, "tokenizer.json")).read_text()
    outcomes = defaultdict(list)
    most_beyond = 0
    figures = {}
    for file in files:
        if sys.argv[2:] and not any(name in file.stem for name in sys.argv[2:]):
            continue
        subject = Subject(file, vocabulary)
        for title, check in CHECKS.items():
            for name, holds in check(subject):
                try:
                    fault = "" if holds() else "wrong"
                except ApiError as error:
                    fault = str(error)
                outcomes[title].append(not fault)
                if fault:
                    print(f"{subject.name}: {title}: {name}: {fault}")
        try:
            beyond = max(checkpoints(subject))
            reuse = [agent_reuse(subject, sends_reasoning) for sends_reasoning in (False, True)]
        except ApiError as error:
            report(subject.name, error, False)
            continue
        most_beyond = max(most_beyond, beyond)
        print(f"{subject.name:<45} {beyond:>3} tokens beyond an end; an agent reuses {reuse[0]:.1%} and {reuse[1]:.1%}")
        if subject.name == "Qwen3.6":
            tokens, ours, alone = long_chat(subject)
            figures["Qwen3.6: the least that an agent reuses"] = f"{min(reuse):.1%}", min(reuse) >= 0.95
            figures[f"Qwen3.6: {tokens} tokens as a chat, and as a raw prompt"] = (
                f"{ours:.2f} s and {alone:.2f} s",
                True,
            )
    for title, held in outcomes.items():
        report(title, f"{sum(held)} of {len(held)}", all(held))
    report("The most shared tokens beyond the end of a message", most_beyond, most_beyond <= 200)
    for title, (figure, holds) in figures.items():
        report(title, figure, holds)
    finish()


if __name__ == "__main__":
    main()
