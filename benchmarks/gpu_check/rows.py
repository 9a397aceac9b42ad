"""What is compared: the load of each row, the figure that it gives, and the checks on its answers."""

from dataclasses import dataclass

from benchmarks.gpu_check.workspace import CheckError

ROWS = ["one", "eight", "many", "prompt", "deep"]
SIDES = {
    "ours-1": "Ours, 1 shard",
    "llama": "llama.cpp, unsplit",
    "ours-2": "Ours, 2 shards",
    "rpc": "llama.cpp, 2 RPC servers",
}
PAIRS = [("ours-1", "llama"), ("ours-2", "rpc")]
# llama.cpp's own default for min_p is not 0.
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0}


@dataclass(frozen=True)
class Row:
    title: str
    measures: str  # "decode", "throughput", "prefill" or "latency"
    requests: int = 1  # all at once
    prompt_tokens: int = 32
    answer_tokens: int = 64
    reuses_prompt: bool = False  # every round has the same one, which the server then has in its prefix cache

    def load(self, seed):
        """As arguments of `shardwright bench`'s Load."""
        lengths = {"prompt_tokens": self.prompt_tokens, "max_tokens": self.answer_tokens}
        return {"concurrency": self.requests, "requests": self.requests, "seed": seed, "extra": SAMPLING, **lengths}

    def figure(self, summary):
        first_token_ms = summary["firstTokenMs"]["median"]
        return {
            "decode": summary["streamTokensPerSecond"],
            "throughput": summary["tokensPerSecond"],
            "prefill": round(1000 * self.prompt_tokens / first_token_ms, 2),
            "latency": first_token_ms,
        }[self.measures]

    def verify(self, exchanges):
        """Refuse answers whose speed would say nothing."""
        expected = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.answer_tokens}
        for exchange in exchanges:
            if exchange.error:
                raise CheckError(f"a request failed: {exchange.error}")
            if exchange.usage != expected:
                raise CheckError(f"the server counted {exchange.usage}, and not {expected}")
            if self.answer_tokens >= 16 and len(set(exchange.text.split())) < self.answer_tokens / 2:
                raise CheckError(f"the answer repeats itself, so the logits are wrong: {exchange.text[:80]!r}")


# Two tokens, since the first may be a special one, which has no text to time.
FIRST_REQUEST = Row("First request's first token, ms", "latency", answer_tokens=2)


def make_rows(names, prompt_tokens, depth):
    """In the order of ROWS. `deep` comes last, because its prompt fills the KV cache."""
    rows = {
        "one": Row("One request, tokens/s", "decode", answer_tokens=128),
        "eight": Row("8 requests, tokens/s in all", "throughput", requests=8),
        "many": Row("32 requests, tokens/s in all", "throughput", requests=32),
        "prompt": Row(f"A {prompt_tokens:,}-token prompt, tokens/s", "prefill", 1, prompt_tokens, answer_tokens=2),
        "deep": Row(f"Decoding at {depth:,} tokens, tokens/s", "decode", 1, depth, reuses_prompt=True),
    }
    return {name: rows[name] for name in ROWS if name in names}


def context_for(rows):
    """A KV cache for the largest row, with a page to spare for each request, in a round number of tokens."""
    needed = max(row.requests * (row.prompt_tokens + row.answer_tokens + 128) for row in rows.values())
    return -(-needed // 4096) * 4096
