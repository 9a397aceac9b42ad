"""Checkpoints through the real command: from a chat template's message ends to the workers of a plan."""

import json
import os
import signal

import pytest

from tests.local.test_models import with_words
from tests.support import architectures
from tests.support.architectures import CASES
from tests.support.incidents import wait_for_copies
from tests.support.local import serve
from tests.support.manifests import manifest, node
from tests.worker.test_checkpoints import words

# As in Qwen's templates, the answer opens with a marker that the history does not have.
TEMPLATE = """{% for message in messages %}w1 {{ message.content }} w2 {% endfor %}
{%- if add_generation_prompt %}w1 w3 w4{% endif %}"""


def message(role, tokens, seed):
    return {"role": role, "content": " ".join(f"w{token}" for token in words(tokens, seed))}


@pytest.mark.slow
def test_c15_a_chat_on_recurrent_layers_is_cheap_again_after_a_worker_was_killed(tmp_path):
    architectures.save(CASES["qwen3.5"], tmp_path)
    folder = architectures.reconfigured(tmp_path, tmp_path / "long", {"max_position_embeddings": 4096})
    with_words(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    chat = [message("system", 1000, 0), message("user", 500, 1)]
    with serve(manifest(f"file://{folder}", placement={"strategy": "Even", "shardCount": 2})) as served:

        def ask(messages):
            """Returns the answer, and how many of the prompt's tokens were computed."""
            reply = served.openai.chat.completions.create(model="any", messages=messages, max_tokens=8, temperature=0)
            usage = reply.usage
            return reply.choices[0].message.content, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens

        assert served.status()["plan"]["checkpoints"] == 32
        answer, computed = ask(chat)
        assert computed > 1500
        again, computed = ask(chat)
        assert (again, computed <= 200) == (answer, True)
        os.kill(served.worker_pid(1), signal.SIGKILL)
        assert ask(chat)[0] == answer
        assert ask([*chat, {"role": "assistant", "content": answer}, message("user", 100, 2)])[1] <= 112 + 200
        assert ask([chat[0], message("user", 100, 3)])[1] <= 102 + 200


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v4", "glm-5.3-flash", "qwen3.8-flash-next"])
def test_sparse_attention_s_entries_and_state_outlive_their_worker(tmp_path, name):
    """Such a layer has two parts in the KV store, and the worker that comes back pulls both from the other node."""
    architectures.save(CASES[name], tmp_path)
    with_words(tmp_path)
    body = manifest(f"file://{tmp_path}", placement={"strategy": "Even", "shardCount": 2}, maxConcurrency=2)
    with serve(body, [node(each, "1Gi") for each in "ab"]) as served:

        def ask():
            """Returns the logprobs of an answer, and how many of the prompt's tokens were not computed."""
            reply = served.complete(architectures.IDS, max_tokens=1, logprobs=5)
            return reply.choices[0].logprobs.top_logprobs[0], reply.usage.prompt_tokens_details.cached_tokens

        expected, cached = ask()
        assert not cached
        wait_for_copies(served.workers())
        os.kill(served.worker_pid(1), signal.SIGKILL)
        found, cached = ask()
        assert found == pytest.approx(expected, abs=0.01)
        assert cached + served.metric("tokens_restored_total") >= 128
