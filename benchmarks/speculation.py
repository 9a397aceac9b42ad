"""Speculative decoding with a draft model, on prose and code with nothing to copy.

SmolLM2-1.7B-Instruct at Q4_K_M runs on two shards, with SmolLM2-135M-Instruct at Q8_0 as its draft model. Each prompt
goes to every server in turn, through HTTP, and a figure is the median of the prompts' ratios.
"""

import argparse
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil

from benchmarks import network
from benchmarks.common import finish, report
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.rivals import Server, llama_server
from shardwright_cli.commands.bench import summarize
from tests.support import models
from tests.support.clients import eventually
from tests.support.local import serve
from tests.support.manifests import manifest

MODEL, DRAFT = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"), (models.SMOLLM, "Q8_0")
CONTEXT = 4096
DRAFTED, TRIPS = 'draft_tokens_total{outcome="proposed",proposer="model"}', "decode_steps_total"
CORES = psutil.cpu_count()
LINK_SECONDS = 0.02
PROMPTS = {
    "prose": [
        "Explain in detail why the seasons change over the course of a year.",
        "Describe, in a few paragraphs, how bread is made.",
        "Write a long story about a lighthouse keeper who finds a map.",
    ],
    "code": [
        "Write a Python class for a binary search tree, with insertion and lookup.",
        "Write a C function that reverses a linked list, and a main function that tests it.",
        "Write a JavaScript function that fetches a URL and retries with exponential back-off.",
    ],
}
WARM_UP = "Explain how a bicycle's gears work, and then write a Python function that computes a gear ratio."
GREEDY, SEEDED = {"temperature": 0}, {"temperature": 0.7, "extra": {"seed": 1, "top_k": 20, "top_p": 0.9}}


def gguf(llama, folder, repository, kind):
    """Made by llama.cpp's own tools, once."""
    if not (file := folder / f"{repository.partition('/')[2]}-{kind}.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            whole = llama.convert(models.download(repository), Path(work, "f16.gguf"))
            llama.quantize(whole, Path(work, "quantized.gguf"), kind).replace(file)
    return file


@contextmanager
def ours(model, draft=None):
    settings = {"maxSeqLen": CONTEXT} | ({"draft": {"source": f"file://{draft}"}} if draft else {})
    shards = [{"node": f"node-{number}"} for number in range(2)]
    with serve(manifest(model, model=settings, shards=shards, prefixReuse=False, speculation=bool(draft))) as served:
        server = Server(served.url, [shard["pid"] for shard in served.shards()])
        server.served = served
        if draft:  # it is loaded after the shards have begun to serve
            eventually(lambda: answer(server, WARM_UP, 12) and served.metric(DRAFTED), 300)
        yield server


def peers(llama, model, draft, stack):
    """Yields llama-server with the same pair: split, whole, and whole with drafts that stop where they are unsure."""
    flags = ["-m", model, "-c", CONTEXT, "-np", 1, "-t", CORES, "--no-cache-prompt", "--cache-ram", 0]
    flags += ["--model-draft", draft, "--spec-type", "draft-simple", "--spec-draft-ngl", 0]
    log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
    for name, more, rpc_flags in (
        ("over 2 RPC servers", [], [["-t", CORES]] * 2),
        ("unsplit", [], []),
        ("unsplit, p-min 0.5", ["--spec-draft-n-max", 8, "--spec-draft-p-min", 0.5], []),
    ):
        yield name, stack.enter_context(llama_server(llama.tools, flags + more, rpc_flags, log, 120))


def answer(server, prompt, tokens, sampling=GREEDY):
    """Returns the tokens a second from the first token on, and the text."""
    (exchange,) = server.exchanges(prompt=prompt, chat=True, max_tokens=tokens, **sampling)
    assert not exchange.error, exchange.error
    return summarize([exchange])["streamTokensPerSecond"], exchange.text


def compare(name, servers, prompts, tokens, least, sampling=GREEDY):
    """Reports the first of our two servers against each other server. `least` has the ratio that each needs."""
    drafting, plain = list(servers)[:2]
    for server in servers.values():  # our policy measures the pipeline anew, and every server builds its graphs
        answer(server, WARM_UP, tokens if server is servers[drafting] else 4, sampling)
    trips_before = servers[drafting].served.metric(TRIPS)
    rounds = [{key: answer(server, prompt, tokens, sampling) for key, server in servers.items()} for prompt in prompts]
    trips = servers[drafting].served.metric(TRIPS) - trips_before
    report(f"{name}, tokens for each trip", f"{tokens * len(prompts) / trips:.2f}")
    for other, needed in zip(list(servers)[1:], least, strict=False):
        ratios = [each[drafting][0] / each[other][0] for each in rounds]
        speeds = [median(each[key][0] for each in rounds) for key in (drafting, other)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}; {speeds[0]:.1f} and {speeds[1]:.1f} tokens/s"
        report(f"{name}, over {other}", f"{median(ratios):.2f} ({spread})", median(ratios) >= needed)
    same = sum(each[drafting][1] == each[plain][1] for each in rounds)
    report(f"{name}, the same text as without", f"{same} of {len(rounds)}", same == len(rounds))


def measure(model, draft, llama, tokens, each_kind):
    prompts = [prompt for pair in list(zip(*PROMPTS.values(), strict=True))[:each_kind] for prompt in pair]
    with ours(model, draft) as drafting, ours(model) as plain:
        servers = {"with a draft": drafting, "no speculation": plain}
        with ExitStack() as stack:
            others = {f"llama.cpp {name}": peer for name, peer in (peers(llama, model, draft, stack) if llama else ())}
            compare("Greedy", servers | others, prompts, tokens, [1.3, 1, 1, 1])
        compare("Seeded", servers, prompts[:2], tokens, [1], SEEDED)
        ports = [port for pid in drafting.pids + plain.pids for port in network.ports_of(pid)]
        with network.delaying(ports, LINK_SECONDS):
            compare("20 ms on each link", servers, prompts[:4], tokens, [2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", help="the folder with llama-server, ggml-rpc-server and llama-quantize")
    parser.add_argument("source", help="llama.cpp's source, for its converter")
    parser.add_argument("models", type=Path, help="where the two GGUF files are made and kept")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--prompts", type=int, default=3, choices=(1, 2, 3), help="of each kind")
    parser.add_argument("--no-peers", action="store_true", help="leave llama-server out")
    options = parser.parse_args()
    llama = LlamaCpp(options.tools, options.source)
    files = [gguf(llama, options.models.resolve(), *each) for each in (MODEL, DRAFT)]
    network.enter()
    measure(*files, None if options.no_peers else llama, options.tokens, options.prompts)
    finish()


if __name__ == "__main__":
    main()
