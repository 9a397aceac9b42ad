"""The confined process that compiles schemas on trial. The gateway cannot stop a compilation of its own."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shardwright_gateway.chat import sandbox

# These hold in the gateway too, where they bound what each token of an answer may cost. A state takes about 500 bytes.
LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)


class _Bytes:
    """In place of the model's tokenizer, which would take as much memory again."""

    tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>"]
    eos_token_id, bos_token_id, special_token_ids = 256, None, [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    table = LLTokenizer(TokenizerWrapper(_Bytes()))

    def attempt(grammar: str) -> None:
        """Only the cost counts. What is wrong with a grammar comes out again in the gateway."""
        LLMatcher(table, grammar, log_level=0, limits=LIMITS).compute_bitmask()

    sandbox.serve(attempt)


if __name__ == "__main__":
    main()
