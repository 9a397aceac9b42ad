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

SPACE = "▁"  # how SentencePiece writes one
MAX_MERGE_CHARACTERS = 4 * MAX_TABLE_CHARACTERS


def listed_merges(name: str, table: TokenTable, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    if not table.merges:
        raise damaged(name, f"{PREFIX}merges is missing")
    tokens, merges = table.tokens, []
    for number, merge in enumerate(table.merges):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(name, f"merge {number}, {merge[:40]!r}, does not join two tokens into a third")
        merges.append((tokens[ids[left]], tokens[ids[right]]))  # the table's strings, so that the copies are freed
    return merges


def merges_from_scores(name: str, table: TokenTable, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every way to cut a piece in two is a merge."""
    scores = _scores(name, table, ids)
    pieces = {piece: piece for piece in scores}
    merges: list[tuple[str, str]] = []
    characters = 0
    for _, equals in groupby(sorted(scores, key=scores.__getitem__, reverse=True), scores.__getitem__):
        tied = []
        for piece in equals:
            for cut in range(1, len(piece)):
                if (left := pieces.get(piece[:cut])) and (right := pieces.get(piece[cut:])):
                    tied.append((left, right))
                    characters += len(piece)
            if len(merges) + len(tied) > MAX_MERGES or characters > MAX_MERGE_CHARACTERS:
                raise damaged(name, f"its pieces make over {MAX_MERGES} merges or {MAX_MERGE_CHARACTERS} characters")
        # Among equals SentencePiece goes from left to right, which grows the longest piece.
        merges += sorted(tied, key=lambda pair: (-len(pair[0]), -len(pair[1])))
    return merges


def _scores(name: str, table: TokenTable, ids: Mapping[str, int]) -> dict[str, float]:
    if not table.scores:
        raise damaged(name, f"{PREFIX}scores is missing")
    scores = {piece: table.scores[at] for piece, at in ids.items() if table.token_type[at] == TokenKind.NORMAL}
    if sum(not score.is_integer() for score in scores.values()) > len(scores) / 2:  # BPE's scores are ranks
        raise UnsupportedModelError(
            f"{name} has a SentencePiece Unigram tokenizer, and only BPE is read from a GGUF; "
            "use the model's safetensors, which come with a tokenizer.json"
        )
    if len(set(scores.values())) == 1:
        # A converter that had no tokenizer.model gives all pieces one score. Their order still tells, except that
        # Llama 2 and Mistral join runs of spaces last.
        scores = {piece: -ids[piece] if piece.strip(SPACE) else -len(table.tokens) for piece in scores}
    # The converter overwrites the scores of user-defined pieces, which SentencePiece ranks first.
    return scores | {piece: 1.0 for piece, at in ids.items() if table.token_type[at] == TokenKind.USER_DEFINED}
