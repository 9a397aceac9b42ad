"""The pooling that an embedding model states: in sentence-transformers' files, or in a GGUF's header."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.formats.json_files import read_json, read_json_list
from shardwright.records import Json
from shardwright.sources import Source

_MODULES_FILE = "modules.json"
_LIBRARY = "sentence_transformers."
_MODULES = ("Transformer", "Pooling", "Normalize")  # in their order. The last may be missing
_FLAG_PREFIX = "pooling_mode_"
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}  # llama.cpp's numbers. 0 is for no pooling


class PoolingMode(StrEnum):
    """Which tokens' final hidden states an embedding is the mean of."""

    LAST_TOKEN = "lasttoken"
    MEAN = "mean"


@dataclass(frozen=True)
class Pooling:
    """How an embedding model makes one vector of a text. Such a model has no LM head here."""

    mode: PoolingMode
    normalize: bool  # to a length of 1
    dimensions: int


def headless_classes(classes: Iterable[str]) -> list[str]:
    """Return transformers' names for these models without their heads, as embedding models are often saved."""
    return [name.partition("For")[0] + suffix for name in classes for suffix in ("Model", "TextModel")]


def read_pooling(source: Source, settings: Json, hidden_size: int) -> Pooling | None:
    """Return None for a model that generates text. `settings` is its config.json, or its GGUF's keys."""
    if source.file:
        return _from_gguf(source, settings, hidden_size)
    pooling = _from_modules(source, hidden_size)
    classes = settings.get("architectures")
    if pooling is None and isinstance(classes, list) and classes and str(classes[0]).endswith("Model"):
        raise UnsupportedModelError(
            f"{source.name} is a {classes[0]}, which has no LM head, and it states no pooling; for embeddings, "
            f"save it with sentence-transformers, which writes {_MODULES_FILE} and 1_Pooling/config.json"
        )
    auto_map = settings.get("auto_map")
    if pooling and isinstance(auto_map, dict) and (own_class := auto_map.get("AutoModel")):
        raise UnsupportedModelError(
            f"{source.name} makes its embeddings with its own code ({own_class!s:.100}), which is never run and may "
            "attend in both directions; use an embedding model that needs none, such as Qwen3-Embedding"
        )
    return pooling


def _from_gguf(source: Source, metadata: Json, hidden_size: int) -> Pooling | None:
    number = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    if not number:
        return None
    name = _GGUF_MODES.get(number, number) if isinstance(number, int) else number
    # A GGUF does not say whether to normalize. OpenAI's embeddings are, and clients count on that.
    return Pooling(_mode(source, [name]), normalize=True, dimensions=hidden_size)


def _from_modules(source: Source, hidden_size: int) -> Pooling | None:
    modules = read_json_list(source, _MODULES_FILE) or []
    if not all(isinstance(module, dict) and isinstance(module.get("type"), str) for module in modules):
        raise ModelError(f"{_MODULES_FILE} of {source.name} is not a list of modules that each have a type")
    types = [module["type"] for module in modules]
    if not any(name.endswith("Pooling") for name in types):  # a reranker, say, which works through its LM head
        return None
    for index, name in enumerate(types):
        if index >= len(_MODULES) or not (name.startswith(_LIBRARY) and name.endswith(f".{_MODULES[index]}")):
            raise UnsupportedModelError(
                f"{source.name} has the module {name:.100} in {_MODULES_FILE}, which is not supported; "
                "use an embedding model that has only Transformer, Pooling and perhaps Normalize, in that order"
            )
    folder = modules[1].get("path")
    if not (isinstance(folder, str) and re.fullmatch(r"\w[\w.-]{0,99}", folder)):
        raise ModelError(f"{_MODULES_FILE} of {source.name} does not name a folder beside it as Pooling's path")
    config = read_json(source, f"{folder}/config.json")
    if config is None:
        raise ModelError(f"{source.name} has no {folder}/config.json, which states its pooling; copy that folder too")
    return Pooling(_mode(source, _stated_modes(config)), normalize=len(types) == len(_MODULES), dimensions=hidden_size)


def _stated_modes(config: Json) -> list[object]:
    """sentence-transformers now writes a name or a list of names. It used to write a flag for each mode."""
    if named := config.get("pooling_mode"):
        return named if isinstance(named, list) else [named]
    flags = {f"{_FLAG_PREFIX}mean_tokens": True} | config  # the library's default
    chosen = (key for key, is_on in flags.items() if key.startswith(_FLAG_PREFIX) and is_on)
    return [re.sub("_tokens?$", "", key.removeprefix(_FLAG_PREFIX)) for key in chosen]


def _mode(source: Source, stated: list[object]) -> PoolingMode:
    if len(stated) != 1 or stated[0] not in list(PoolingMode):
        raise UnsupportedModelError(
            f"{source.name} states the pooling {' and '.join(map(str, stated)) or 'none':.100}, which is not "
            f"supported; use an embedding model whose pooling is {' or '.join(PoolingMode)}"
        )
    return PoolingMode(str(stated[0]))
