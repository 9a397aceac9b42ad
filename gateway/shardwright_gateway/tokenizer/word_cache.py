"""The removal of the cache of words that the tokenizers library gives a BPE model.

The cache saves only a seventh of the time, and clients' words fill it: 3 MiB in each thread with prose, and 50 MiB with
long words. The only public way to be rid of it is `cache_capacity=0` when the model is constructed. A tokenizer.json
cannot say that, so its model is built a second time.

A Unigram model has no such setting and keeps its cache, which all threads share and which stops at 10,000 words.
"""

import json

from tokenizers import Tokenizer
from tokenizers.models import BPE


def drop_word_cache(tokenizer: Tokenizer) -> None:
    """Replaces the tokenizer's BPE model with the same one without a cache."""
    if not isinstance(tokenizer.model, BPE):
        return
    # As the library writes it, whatever the file's age: each key is an argument of BPE, and each merge is a pair.
    model = json.loads(tokenizer.to_str())["model"]
    tokenizer.model = BPE()  # so that the old model's memory is free for the new one
    arguments = {key: value for key, value in model.items() if key != "type" and value is not None}
    merges = arguments["merges"]
    for index, pair in enumerate(merges):  # in place, since there may be half a million
        merges[index] = tuple(pair)
    tokenizer.model = BPE(**arguments, cache_capacity=0)
