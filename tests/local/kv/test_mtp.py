"""A recurrent model that drafts with its own MTP layer, through the real command."""

import re

import pytest

from shardwright.protocol.frames import PAGE_TOKENS
from tests.local.test_models import with_words
from tests.support import mtp_models
from tests.support.architectures import IDS
from tests.support.clients import eventually
from tests.support.conversations import ROUNDING
from tests.support.incidents import kill
from tests.support.local import serve
from tests.support.manifests import manifest

PROMPT, ANSWER_TOKENS, TOKENS_BEFORE = IDS[:150], 350, 130
# A random MTP layer knows nothing of its model. But they share the seed's noise, which here decides most tokens.
SAMPLING = {"temperature": 2, "seed": 7, "logprobs": 1}


def mtp_drafts(served):
    """Return how many of the MTP layer's drafts were proposed, and how many were accepted."""
    text = served.http.get("/metrics").text
    pattern = r'^shardwright_draft_tokens_total\{outcome="%s",proposer="model"\} (.+)'
    return [float(re.search(pattern % outcome, text, re.M)[1]) for outcome in ("proposed", "accepted")]


def logprobs_of(choices):
    return [logprob for choice in choices if choice.logprobs for logprob in choice.logprobs.token_logprobs]


@pytest.mark.slow
def test_the_text_is_the_same_with_drafts_and_across_the_loss_of_the_drafting_worker(tmp_path, hooks):
    folder = mtp_models.save("qwen3.5", tmp_path / "model", logit_scale=0.3).folder
    with_words(folder)
    placement = {"strategy": "Even", "shardCount": 2}

    def ask(served, prompt=PROMPT, tokens=ANSWER_TOKENS, **options):
        return served.complete(prompt, max_tokens=tokens, extra_body={"ignore_eos": True}, **options)

    def next_turn(served, answer):
        prompt = PROMPT + [int(word[1:]) for word in answer.split()] + IDS[:5]
        return ask(served, prompt, 4)

    with serve(manifest(f"file://{folder}", placement=placement, speculation=False)) as served:
        greedy = ask(served, tokens=40).choices[0].text
        (expected,) = ask(served, **SAMPLING).choices
        expected_next = next_turn(served, expected.text).choices[0].text

    hooks.order("slow-steps")
    with serve(manifest(f"file://{folder}", placement=placement), env=hooks.environment) as served:
        assert served.status()["plan"]["mtp"]
        chunks = (choice for chunk in ask(served, stream=True, **SAMPLING) for choice in chunk.choices)
        found = []
        with hooks.crawling(len(PROMPT) + TOKENS_BEFORE):
            while len(logprobs_of(found)) < TOKENS_BEFORE:
                found.append(next(chunks))
            # Of the snapshots that were taken amid drafts, this one is copied to the other worker.
            eventually(lambda: served.status()["protection"]["protectedTokens"] >= 4 * PAGE_TOKENS)
            proposed, accepted = mtp_drafts(served)
            assert proposed > accepted > 0
            kill(served, 1)
            eventually(lambda: served.metric("tokens_restored_total"))
        found += chunks
        text = "".join(choice.text for choice in found)
        assert text == expected.text
        assert logprobs_of(found) == pytest.approx(logprobs_of([expected]), abs=ROUNDING)
        assert served.metric("tokens_restored_total") >= 4 * PAGE_TOKENS
        assert mtp_drafts(served)[1] > accepted
        reply = next_turn(served, text)
        assert reply.choices[0].text == expected_next
        assert reply.usage.prompt_tokens_details.cached_tokens >= 7 * PAGE_TOKENS
        assert ask(served, tokens=40).choices[0].text == greedy
        print(f"{accepted:.0f} of {proposed:.0f} drafts were accepted before the loss, and in all {mtp_drafts(served)}")
