"""A made-up byte-level BPE vocabulary, in which a prompt of N words from `shardwright bench` has N tokens.

It has no token for a byte outside printable ASCII. A random model would sample such tokens, and since they are not text
by themselves, a server would hold them back, and the client would time them wrongly.
"""

import itertools
import string

from shardwright_cli.commands.bench import WORDS

SPACE, NEWLINE = "Ġ", "Ċ"  # as byte-level BPE spells them
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_vocabulary(size):
    """The tokens in the order of their ids, with the special ones last, and the merges in the order of their ranks."""
    tokens = dict.fromkeys([*map(chr, range(ord("!"), ord("~") + 1)), SPACE, NEWLINE])
    ranks = {}

    def merge(left, right):
        ranks[left, right] = len(ranks)
        tokens[left + right] = None

    # A new merge has the last rank, so it cannot break up a word that earlier ones make whole.
    for word in [*(SPACE + word for word in WORDS.split()), *WORDS.split()]:
        while len(pieces := _encode(word, ranks)) > 1:
            merge(*pieces[:2])
    for filler in _fillers():
        if len(tokens) == size - len(SPECIAL_TOKENS):
            break
        if filler not in tokens:
            merge(filler[:-1], filler[-1])
    return [*tokens, *SPECIAL_TOKENS], [" ".join(pair) for pair in ranks]


def _encode(word, ranks):
    pieces = list(word)
    while known := [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(pieces)) if pair in ranks]:
        _, at = min(known)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


def _fillers():
    """Every word of small letters, shortest first, so that each is an earlier one and a letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield SPACE + "".join(letters)
