"""Other formats and architectures, through the real command."""

import json
import os
import signal

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from tokenizers.processors import TemplateProcessing

from shardwright.api.plan import ModelRef
from shardwright_gateway.dialects.chat_completions import ChatRequest
from shardwright_gateway.dialects.completions import CompletionRequest
from shardwright_gateway.model import load_model
from shardwright_gateway.processing.prompts import tokenize
from tests.support import architectures, ggufs, models, vocabularies
from tests.support.architectures import CASES, IDS, VOCABULARY, Case
from tests.support.hub import Hub
from tests.support.local import serve
from tests.support.manifests import manifest

THREE = {"strategy": "Even", "shardCount": 3}
WRITES_BOS = "{{ bos_token }} {{ messages[0].content }}"


@pytest.mark.slow
def test_smollm_answers_from_a_gguf_in_parts_on_a_hub_and_sigkill_leaves_nothing_running(tmp_path):
    original = models.download()
    keys = vocabularies.header_of_tokenizer(Tokenizer.from_file(str(original / "tokenizer.json")), pre="smollm")
    keys = {key: value[:49152] if isinstance(value, list) else value for key, value in keys.items()}
    keys |= {
        "general.architecture": None,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": json.loads((original / "tokenizer_config.json").read_text())["chat_template"],
    }
    first = ggufs.convert(original, tmp_path / "smollm.gguf", lambda name: "Q8_0", parts=3, keys=keys)
    spec = manifest(f"hf://owner/smollm-GGUF/{first.name}", placement=THREE)
    with Hub({"owner/smollm-GGUF": tmp_path}) as hub, serve(spec, env={"HF_ENDPOINT": hub.url}) as served:
        (choice,) = served.chat("What is the capital of France?").choices
        assert len(served.shards()) == 3
        served.assert_stops_cleanly(signal.SIGKILL)
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def with_words(folder, ends=()):
    """A tokenizer that has a word for each id, and adds BOS."""
    tokenizer = Tokenizer(WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.post_processor = TemplateProcessing(single="w1 $A", special_tokens=[("w1", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "w1", "chat_template": WRITES_BOS}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(ends)}))


def greedy(case, ids, count):
    model = architectures.build(case)
    with torch.no_grad():
        for _ in range(count):
            ids = [*ids, int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())]
    return ids[-count:]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-4-shared"])
@pytest.mark.slow
def test_state_that_is_no_plain_kv_cache_is_made_again_after_a_fault(tmp_path, name):
    architectures.save(CASES[name], tmp_path)
    with_words(tmp_path)
    expected = [f"w{token}" for token in greedy(CASES[name], IDS[:30], 12)]
    with serve(manifest(f"file://{tmp_path}", placement=THREE, maxConcurrency=2)) as served:
        os.kill(served.worker_pid(1), signal.SIGSTOP)  # the first shard prefills the prompt, to no avail
        assert served.complete(IDS[:30], max_tokens=12).choices[0].text.split() == expected
        assert served.resumed() >= 1


def test_m5_any_of_several_ids_ends_an_answer(tmp_path):
    architectures.save(CASES["llama-3"], tmp_path)
    prompts = IDS[10:20], IDS[20:30]
    answers = [greedy(CASES["llama-3"], prompt, 4) for prompt in prompts]
    ends = [answer[-1] for answer in answers]
    assert len(set(ends) - {token for answer in answers for token in answer[:-1]}) == 2
    with_words(tmp_path, ends=ends)
    with serve(manifest(f"file://{tmp_path}")) as served:
        for prompt, answer in zip(prompts, answers, strict=True):
            (choice,) = served.complete(prompt).choices
            assert (choice.text.split(), choice.finish_reason) == ([f"w{token}" for token in answer[:-1]], "stop")


@pytest.mark.parametrize("is_gguf", [False, True])
def test_m5_a_template_that_writes_bos_gets_no_second_one(tmp_path, is_gguf):
    architectures.save(Case("llama", {"vocab_size": 1024}), tmp_path)
    with_words(tmp_path)
    if is_gguf:
        keys = vocabularies.header_of_sentencepiece(vocabularies.train_sentencepiece(), eot_token_id=7)
        keys |= {"general.architecture": None, "tokenizer.chat_template": WRITES_BOS}
        tmp_path = ggufs.convert(tmp_path, tmp_path / "model.gguf", keys=keys)
    model = load_model(ModelRef(source=f"file://{tmp_path}"))
    for request in (ChatRequest(messages=[{"role": "user", "content": "w5"}]), CompletionRequest(prompt="w5")):
        ids = tokenize(model, request.to_generation_request(), 512)[0].ids
        assert (ids[0], ids.count(1)) == (1, 1)
    assert model.stop_ids == ({2, 7} if is_gguf else {2})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v1", "<s> [INST] s\n\nu [/INST] a</s> [INST] v [/INST]"),
        ("mistral-v3", "<s>[INST] s\n\nu[/INST] a</s>[INST] v[/INST]"),
        ("mistral-v3-tekken", "<s>[INST]s\n\nu[/INST]a</s>[INST]v[/INST]"),
        ("mistral-v7", "<s>[SYSTEM_PROMPT] s[/SYSTEM_PROMPT][INST] u[/INST] a</s>[INST] v[/INST]"),
        ("mistral-v7-tekken", "<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST]a</s>[INST]v[/INST]"),
        ("some-other-name", None),
    ],
)
def test_a_template_that_is_only_a_name_never_becomes_the_prompt(tmp_path, name, expected):
    architectures.save(Case("llama", {"vocab_size": 1024}), tmp_path)
    keys = vocabularies.header_of_sentencepiece(vocabularies.train_sentencepiece())
    keys |= {"general.architecture": None, "tokenizer.chat_template": name}
    file = ggufs.convert(tmp_path, tmp_path / "model.gguf", keys=keys)
    template = load_model(ModelRef(source=f"file://{file}")).template
    messages = zip(("system", "user", "assistant", "user"), "suav", strict=True)
    assert (template and template.render([{"role": role, "content": text} for role, text in messages])) == expected
