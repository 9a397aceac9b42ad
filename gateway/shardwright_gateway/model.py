"""What the gateway reads of a model: its headers, tokenizer, chat template, stop tokens and sampling defaults."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer

from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.model.checkpoint import TEXT_FILES, open_checkpoint
from shardwright.model.formats.json_files import read_json
from shardwright.model.pooling import Pooling
from shardwright.model.profile import ModelProfile
from shardwright.records import Json, digest
from shardwright.sources import ReadContext, Source, open_source
from shardwright.sources.peers.directory import PeerDirectory
from shardwright.text import decode_text
from shardwright_gateway.chat import deepseek_template, mistral_templates, tool_formats
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.sampling_defaults import SamplingDefaults
from shardwright_gateway.structured_output.grammar import GrammarCompiler
from shardwright_gateway.tokenizer.control_tokens import ControlTokens
from shardwright_gateway.tokenizer.gguf import vocabulary
from shardwright_gateway.tokenizer.token_bytes import TokenBytes
from shardwright_gateway.tokenizer.word_cache import drop_word_cache

_MAX_SUPPRESSED_TOKENS = 1024  # each is sent with every step
_GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # where they differ from ours


@dataclass(frozen=True)
class Model:
    """A model without its weights: all that it takes to turn requests into tokens, and tokens into answers."""

    ref: ModelRef  # with its commit
    profile: ModelProfile
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    sampling_defaults: SamplingDefaults
    token_bytes: TokenBytes
    grammars: GrammarCompiler
    pooling: Pooling | None = None  # only an embedding model has one
    suppressed_ids: tuple[int, ...] = ()  # never sampled, such as those that only close an image
    _by_tool_format: dict[str, "Model"] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def profile_digest(self) -> str:
        return digest(self.profile.to_json())

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.template.literals if self.template else ())

    def with_tool_format(self, name: str) -> "Model":
        """Returns the model as it is served under this value of spec.model.toolFormat. It reads nothing again."""
        tool_format = tool_formats.BY_NAME.get(name)
        # A template that takes no tools would show the model none, so they stay in the system message.
        if tool_format is None or self.template is None or "tools" not in self.template.variables:
            return self
        if name not in self._by_tool_format:
            template = self.template.with_tool_format(tool_format)
            stop_ids = self.stop_ids | _call_stop_ids(self.tokenizer, template)
            self._by_tool_format.clear()  # each may come to hold copies of the tokenizer
            self._by_tool_format[name] = replace(
                self,
                template=template,
                stop_ids=stop_ids,
                token_bytes=TokenBytes(self.tokenizer, template.markers),
                grammars=GrammarCompiler(self.tokenizer, self.profile.vocab_size, stop_ids),
            )
        return self._by_tool_format[name]


class _TextSettings(NamedTuple):
    """The parts of a model that a GGUF has in its header, and a safetensors model in files of their own."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_ids: frozenset[int]
    sampling_defaults: SamplingDefaults
    suppress_tokens: object  # as the model has it


def load_model(ref: ModelRef, peers: PeerDirectory | None = None) -> Model:
    """Reads the model from its workers or its source. It blocks, so the gateway calls it in a thread."""
    with closing(open_source(ref, ReadContext(peers=peers) if peers else None)) as source:
        checkpoint = open_checkpoint(source, vocabulary=True)
        read_text_settings = _from_gguf if source.file else _from_files
        tokenizer, template, stop_ids, sampling_defaults, suppressed = read_text_settings(source, checkpoint.settings)
        pinned_ref = ref.model_copy(update={"commit": source.commit})
        profile = checkpoint.profile()
    stop_ids |= _call_stop_ids(tokenizer, template)
    return Model(
        ref=pinned_ref,
        profile=profile,
        tokenizer=tokenizer,
        template=template,
        stop_ids=stop_ids,
        sampling_defaults=sampling_defaults,
        token_bytes=TokenBytes(tokenizer, template.markers if template else ""),
        grammars=GrammarCompiler(tokenizer, profile.vocab_size, stop_ids),
        pooling=checkpoint.blueprint.pooling,
        suppressed_ids=_suppressed_ids(source.name, suppressed, profile.vocab_size),
    )


def read_tokenizer(source: Source, settings: Json) -> Tokenizer:
    """Reads only the tokenizer of a checkpoint that was opened with its vocabulary."""
    return vocabulary.tokenizer_from_gguf(source.name, settings) if source.file else _read_tokenizer(source)


def _suppressed_ids(name: str, listed: object, vocab_size: int) -> tuple[int, ...]:
    """Returns the ids in a model's `suppress_tokens`. Those beyond its vocabulary mean nothing, as in transformers."""
    if not listed:
        return ()
    if not isinstance(listed, list) or len(listed) > _MAX_SUPPRESSED_TOKENS or {*map(type, listed)} != {int}:
        raise ModelError(
            f"suppress_tokens of {name} is not a list of at most {_MAX_SUPPRESSED_TOKENS} token ids; "
            "use a copy of the model in which it is"
        )
    return tuple(token for token in listed if 0 <= token < vocab_size)


def _call_stop_ids(tokenizer: Tokenizer, template: ChatTemplate | None) -> frozenset[int]:
    """Returns the token that ends an answer with calls, which a model's files may not list among its stop tokens."""
    text = template.tool_format.stop_token if template and template.tool_format else ""
    token = tokenizer.token_to_id(text)
    return frozenset() if token is None else frozenset([token])


def _from_gguf(source: Source, metadata: Json) -> _TextSettings:
    tokenizer = vocabulary.tokenizer_from_gguf(source.name, metadata)
    text = metadata.get("tokenizer.chat_template") or _built_in_template(metadata["general.architecture"])
    template = _compile_template(text, vocabulary.special_tokens(metadata))
    recommended = {
        key: metadata.get(f"general.sampling.{_GGUF_SAMPLING_KEYS.get(key, key)}")
        for key in SamplingDefaults.model_fields
    }
    sampling_defaults = SamplingDefaults.from_recommended(recommended)
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens")
    return _TextSettings(tokenizer, template, vocabulary.stop_ids(metadata), sampling_defaults, suppressed)


def _from_files(source: Source, config: Json) -> _TextSettings:
    tokenizer = _read_tokenizer(source)
    tokenizer_config = read_json(source, "tokenizer_config.json") or {}
    special_tokens_map = read_json(source, "special_tokens_map.json") or {}
    generation_config = read_json(source, "generation_config.json") or {}
    special_tokens = _special_tokens(special_tokens_map | tokenizer_config)
    text = _read_template(source, tokenizer_config) or _built_in_template(config.get("model_type"))
    template = _compile_template(text, special_tokens)

    eos_ids = [tokenizer.token_to_id(special_tokens.get("eos_token", ""))]
    for settings in (config, config.get("text_config"), generation_config):
        given = settings.get("eos_token_id") if isinstance(settings, dict) else None
        eos_ids += given if isinstance(given, list) else [given]
    stop_ids = frozenset(token for token in eos_ids if isinstance(token, int))
    sampling_defaults = SamplingDefaults.from_recommended(generation_config)
    return _TextSettings(tokenizer, template, stop_ids, sampling_defaults, generation_config.get("suppress_tokens"))


def _built_in_template(architecture: object) -> str | None:
    return deepseek_template.TEMPLATE if architecture in deepseek_template.ARCHITECTURES else None


def _compile_template(text: object, special_tokens: dict[str, str]) -> ChatTemplate | None:
    if not isinstance(text, str):
        return None
    template = mistral_templates.BY_NAME.get(text, text)
    if "messages" not in template:  # it would give every chat the same prompt
        return None
    return ChatTemplate(template, special_tokens)


def _read_text(source: Source, file: str) -> str | None:
    data = source.read(file, TEXT_FILES[file])
    if data is None:
        return None
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise ModelError(f"{file} of {source.name} cannot be read: {error}; save it as UTF-8") from None


def _read_tokenizer(source: Source) -> Tokenizer:
    text = _read_text(source, "tokenizer.json")
    if text is None:
        raise ModelError(
            f"{source.name} has no tokenizer.json; use a GGUF of the model, or add one with save_pretrained"
        )
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
        del text  # it may be tens of megabytes, and the next step takes much memory too
        drop_word_cache(tokenizer)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library raises a plain Exception, or a panic, which is not even that
        raise ModelError(f"tokenizer.json of {source.name} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(settings: Json) -> dict[str, str]:
    """Picks out `bos_token` and its like. Each is given as its text, or as an object that holds the text."""
    tokens = {}
    for key, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            tokens[key] = text
    return tokens


def _read_template(source: Source, tokenizer_config: Json) -> str | None:
    if text := _read_text(source, "chat_template.jinja"):
        return text
    template = tokenizer_config.get("chat_template")
    if not template:  # models that also see images may have it only for their processor
        template = (read_json(source, "chat_template.json") or {}).get("chat_template")
    if isinstance(template, list):
        by_name = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
        template = by_name.get("default")
    return template if isinstance(template, str) else None
