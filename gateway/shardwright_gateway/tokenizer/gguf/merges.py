"""The merges of a GGUF's BPE tokenizer, best first: as it lists them, or worked out from SentencePiece scores."""

from collections.abc import Mapping
from itertools import groupby

from shardwright.errors import UnsupportedModelError
from shardwright_gateway.tokenizer.gguf.token_table import (
    MAX_MERGES,
    MAX_TABLE_CHARACTERS,
    PREFIX,
    TokenKind,
    TokenTable,
    damaged,
)

SPACE = "▁"  # how SentencePiece writes a space
MAX_MERGE_CHARACTERS = 4 * MAX_TABLE_CHARACTERS


def listed_merges(name: str, table: TokenTable, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    if not table.merges:
        raise damaged(name, f"{PREFIX}merges is missing")
    tokens = table.tokens
    merges = []
    for number, merge in enumerate(table.merges):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(name, f"merge {number}, {merge[:40]!r}, does not join two tokens into a third")
        merges.append((tokens[ids[left]], tokens[ids[right]]))  # the table's strings, so that the copies are freed
    return merges


def merges_from_scores(name: str, table: TokenTable, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Derives the merges. SentencePiece joins neighbours into the best token, so each cut of one is a merge."""
    scores = _scores(name, table, ids)
    interned = {token: token for token in scores}  # the table's strings, so that the slices are freed
    merges: list[tuple[str, str]] = []
    characters = 0
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    for _, equally_good in groupby(best_first, scores.__getitem__):
        tied = []
        for token in equally_good:
            for cut in range(1, len(token)):
                left = interned.get(token[:cut])
                if left and (right := interned.get(token[cut:])):
                    tied.append((left, right))
                    characters += len(token)
            if len(merges) + len(tied) > MAX_MERGES or characters > MAX_MERGE_CHARACTERS:
                raise damaged(name, f"its pieces make over {MAX_MERGES} merges or {MAX_MERGE_CHARACTERS} characters")
        # Among equals SentencePiece goes from left to right, which grows the longest token.
        merges += sorted(tied, key=lambda pair: (-len(pair[0]), -len(pair[1])))
    return merges


def _scores(name: str, table: TokenTable, ids: Mapping[str, int]) -> dict[str, float]:
    """Returns SentencePiece's score for each token that merges can make."""
    if not table.scores:
        raise damaged(name, f"{PREFIX}scores is missing")
    scores = {
        token: table.scores[token_id]
        for token, token_id in ids.items()
        if table.token_type[token_id] == TokenKind.NORMAL
    }
    fractional = sum(1 for score in scores.values() if not score.is_integer())
    if fractional > len(scores) / 2:  # BPE's scores are ranks
        raise UnsupportedModelError(
            f"{name} has a SentencePiece Unigram tokenizer, and only BPE is read from a GGUF; "
            "use the model's safetensors, which come with a tokenizer.json"
        )
    if len(set(scores.values())) == 1:
        # A converter that had no tokenizer.model gives all tokens one score. Their order still tells, except that
        # Llama 2 and Mistral join runs of spaces last.
        scores = {token: -ids[token] if token.strip(SPACE) else -len(table.tokens) for token in scores}
    # The converter overwrites the scores of user-defined tokens, which SentencePiece ranks first.
    user_defined = [token for token, token_id in ids.items() if table.token_type[token_id] == TokenKind.USER_DEFINED]
    return scores | dict.fromkeys(user_defined, 1.0)
