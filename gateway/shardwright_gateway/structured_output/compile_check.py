"""The sandboxed process that compiles a schema first, since the gateway cannot stop a compilation of its own."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shardwright_gateway.chat import sandbox

# These hold in the gateway too, where they bound what each token of an answer may cost. A state takes about 500 bytes.
LIMITS = LLParserLimits(max_lexer_states=100_000, verbose_errors=False)


class _ByteTokenizer:
    """A token for each byte, in place of the model's tokenizer, which would take as much memory again."""

    tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>"]
    eos_token_id = 256
    bos_token_id = None
    special_token_ids = [eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    tokenizer = LLTokenizer(TokenizerWrapper(_ByteTokenizer()))

    def compile_grammar(grammar: str) -> None:
        """Returns nothing, since only the cost counts. What is wrong with a grammar comes out again in the gateway."""
        LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS).compute_bitmask()

    sandbox.serve(compile_grammar)


if __name__ == "__main__":
    main()
