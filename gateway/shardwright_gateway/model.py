"""What the gateway reads of a model: its headers, tokenizer, chat template, stop tokens and sampling defaults."""

from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError
from tokenizers import Tokenizer
from tokenizers.models import BPE, Unigram

from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.model.checkpoint import MAX_CONFIG_BYTES, open_checkpoint, read_json
from shardwright.model.profile import ModelProfile
from shardwright.quantity import MIB
from shardwright.records import Json, digest
from shardwright.sources import Source, open_source
from shardwright_gateway.chat import mistral_templates
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.dialects.requests import SamplingDefaults
from shardwright_gateway.structured_output.grammar import Grammars
from shardwright_gateway.tokenizer.gguf import vocabulary
from shardwright_gateway.tokenizer.token_bytes import TokenBytes

MAX_TOKENIZER_BYTES = 128 * MIB
_Language = tuple[Tokenizer, ChatTemplate | None, frozenset[int], Json]
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


@dataclass(frozen=True)
class Model:
    ref: ModelRef  # with its commit
    profile: ModelProfile
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    defaults: SamplingDefaults
    spelling: TokenBytes
    grammars: Grammars

    @cached_property
    def profile_digest(self) -> str:
        return digest(self.profile.to_json())


def load_model(ref: ModelRef) -> Model:
    with closing(open_source(ref)) as source:
        checkpoint = open_checkpoint(source, vocabulary=True)
        tokenizer, template, stop_ids, draw = (_from_gguf if source.file else _from_files)(source, checkpoint.settings)
        ref, profile = ref.model_copy(update={"commit": source.commit}), checkpoint.profile()
    if isinstance(tokenizer.model, BPE | Unigram):
        # Its cache of clients' words grows to 3 MiB in each thread, and saves only a seventh of the time.
        tokenizer.model._resize_cache(0)
    spelling = TokenBytes(tokenizer, template.markers if template else "")
    grammars = Grammars(tokenizer, profile.vocab_size, stop_ids)
    return Model(ref, profile, tokenizer, template, stop_ids, _defaults(draw), spelling, grammars)


def _defaults(given: Json) -> SamplingDefaults:
    """They are only advice, so one that a request could not ask for is passed over."""
    usable: Json = {}
    for key in SamplingDefaults.model_fields:
        with suppress(ValidationError):
            usable |= SamplingDefaults.model_validate({key: given.get(key)}).model_dump(exclude_unset=True)
    return SamplingDefaults.model_validate(usable)


def _from_gguf(source: Source, keys: Json) -> _Language:
    tokenizer, text = vocabulary.tokenizer_from_gguf(source.name, keys), keys.get("tokenizer.chat_template")
    draw = {key: keys.get(f"general.sampling.{_GGUF_NAMES.get(key, key)}") for key in SamplingDefaults.model_fields}
    return tokenizer, _template(text, vocabulary.special_tokens(keys)), vocabulary.stop_ids(keys), draw


def _from_files(source: Source, config: Json) -> _Language:
    tokenizer, settings = _read_tokenizer(source), read_json(source, "tokenizer_config.json") or {}
    special = _special_tokens((read_json(source, "special_tokens_map.json") or {}) | settings)
    ends = [tokenizer.token_to_id(special.get("eos_token", ""))]
    generation = read_json(source, "generation_config.json") or {}
    for each in (config, config.get("text_config"), generation):
        given = each.get("eos_token_id") if isinstance(each, dict) else None
        ends += given if isinstance(given, list) else [given]
    template = _template(_read_template(source, settings), special)
    return tokenizer, template, frozenset(end for end in ends if isinstance(end, int)), generation


def _template(text: object, special_tokens: dict[str, str]) -> ChatTemplate | None:
    """A text that never looks at the messages would give every chat the same prompt."""
    text = mistral_templates.BY_NAME.get(text, text) if isinstance(text, str) else ""
    return ChatTemplate(text, special_tokens) if "messages" in text else None


def _read_tokenizer(source: Source) -> Tokenizer:
    data = source.read("tokenizer.json", MAX_TOKENIZER_BYTES)
    if data is None:
        raise ModelError(
            f"{source.name} has no tokenizer.json; use a GGUF of the model, or add one with save_pretrained"
        )
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(data.decode("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"tokenizer.json of {source.name} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(settings: Json) -> dict[str, str]:
    given = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in given.items() if key.endswith("_token") and isinstance(value, str)}


def _read_template(source: Source, settings: Json) -> str | None:
    if data := source.read("chat_template.jinja", MAX_CONFIG_BYTES):
        return data.decode("utf-8-sig", errors="replace")
    # Models that also see images may have it only for their processor.
    template = settings.get("chat_template") or (read_json(source, "chat_template.json") or {}).get("chat_template")
    if isinstance(template, list):
        named = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None
