"""LangChain, guidellm and lm-evaluation-harness against three shards. The argument is a venv that has all three."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.common import finish, report
from tests.support import models
from tests.support.local import serve
from tests.support.manifests import manifest

REQUESTS = 12
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Iceland": "Reykjavík"}
FORMS = [
    "Question: What is the capital of {}?\nAnswer:",
    "The seat of government of {} is",
    "She flew to {}'s capital,",
]
LANGCHAIN = '''
import sys
from typing import Literal
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

class Weather(BaseModel):
    """Look up the weather."""
    city: Literal["Oslo", "Rome"]

chat = ChatOpenAI(base_url=sys.argv[1], api_key="unused", model="test", temperature=0, max_tokens=60, stream_usage=True)
question = "What is the capital of France?"
whole, chunks = chat.invoke(question), list(chat.stream(question))
streamed = sum(chunks[1:], chunks[0])
assert "Paris" in whole.content == streamed.content and streamed.usage_metadata["output_tokens"]
assert len(chat.batch([question] * 3)) == 3
assert chat.bind(logprobs=True).invoke(question).response_metadata["logprobs"]["content"]
for method in ("json_schema", "function_calling"):
    assert isinstance(chat.with_structured_output(Weather, method=method).invoke("Is it warm in Rome?"), Weather)
chunks = list(chat.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False).stream("Is it warm in Rome?"))
called = sum(chunks[1:], chunks[0])
result = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "Yes"}
assert chat.bind_tools([Weather]).invoke([("user", "Is it warm in Rome?"), called, result]).usage_metadata
'''


def run(folder, *command):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder), "OPENAI_API_KEY": "unused"}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def likelihoods(tools, folder, kind, settings):
    rows = [
        {"text": form.format(country), "choices": list(CAPITALS.values()), "right": at}
        for at, country in enumerate(CAPITALS)
        for form in FORMS
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "capitals", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "right"}
    (folder / "capitals.yaml").write_text(yaml.safe_dump(task))
    flags = ["--tasks", "capitals", "--include_path", ".", "--log_samples", "--output_path", kind, "--batch_size", 8]
    run(folder, tools / "lm_eval", "--model", kind, "--model_args", settings, "--device", "cpu", *flags)
    samples = map(json.loads, next((folder / kind).rglob("samples_*.jsonl")).read_text().splitlines())
    return [float(each[0]) for sample in samples for each in sample["filtered_resps"]]


def load(tools, folder, url, model):
    """How many of its requests succeeded, and how many did not."""
    flags = {
        "backend": f"openai_http,target={url}",
        "profile": "concurrent,streams=4",
        "constraint": f"max_requests,count={REQUESTS}",
        "tokenizer": f"hf_auto,model={model}",
        "data": "synthetic_text,prompt_tokens=64,output_tokens=16",
        "output": "json,path=load.json",
    }
    run(folder, tools / "guidellm", "run", *(f"--{flag}=kind={value}" for flag, value in flags.items()))
    totals = json.loads((folder / "load.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    return totals["successful"], totals["total"] - totals["successful"]


def main(tools):
    model = models.download()
    with tempfile.TemporaryDirectory() as name, serve(manifest(model, placement={"shardCount": 3})) as served:
        folder = Path(name)
        run(folder, tools / "python", "-c", LANGCHAIN, f"{served.url}/v1")
        report("LangChain: answers, streams, logprobs, structured output and tools", "work")

        good, bad = load(tools, folder, served.url, model)
        report("guidellm: requests", f"{good} succeeded, {bad} failed", (good, bad) == (REQUESTS, 0))

        settings = f"model=test,tokenizer={model},base_url={served.url}/v1/completions"
        ours = likelihoods(tools, folder, "local-completions", settings)
        theirs = likelihoods(tools, folder, "hf", f"pretrained={model},dtype=float32")
        worst = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
        report(f"lm-evaluation-harness: the worst of {len(ours)} log-likelihoods", f"off by {worst:.2%}", worst <= 0.01)
    finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute() / "bin")
