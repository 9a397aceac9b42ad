"""From a model's settings to its blueprint, or to a refusal that names what stands in the way."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.architectures import ARCHITECTURES
from shardwright.model.blueprint import Blueprint
from shardwright.model.formats.gguf import GgufHeader
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.settings import ModelSettings, UnsupportedSettingError
from shardwright.records import Json
from shardwright.sources import Source

_CHOICES = f"use one of {', '.join(architecture.title for architecture in ARCHITECTURES)}"


def from_config(name: str, config: Json) -> tuple[ModelSettings, Blueprint]:
    # A model that also sees or hears keeps its language model's settings one level down.
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    model_type, classes = text.get("model_type"), config.get("architectures")
    if text is not config and not model_type:
        model_type = f"{config.get('model_type')}_text"
    named = classes[0] if isinstance(classes, list) and classes else classes or None
    architecture = next((a for a in ARCHITECTURES if model_type in a.model_types and named in (None, *a.classes)), None)
    code = config.get("auto_map")
    own_class = code.get("AutoModelForCausalLM") if isinstance(code, dict) else None
    # Some models still carry the code that transformers has since taken in.
    if own_class and not (architecture and str(own_class).rpartition(".")[2] in architecture.classes):
        raise UnsupportedModelError(f"{name} needs its own code ({own_class!s:.100}), which is never run; {_CHOICES}")
    if architecture is None:
        raise UnsupportedModelError(
            f"{name} has an unsupported architecture: {named or 'unnamed'!s:.100} "
            f"(model_type {model_type!s:.100}); {_CHOICES}"
        )
    _check_quantization(name, config.get("quantization_config") or text.get("quantization_config"), architecture)
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") is True else {}
    with _naming_faults(name, f"config.json of {name} is"):
        settings = architecture.model_validate(text | tied | {"is_gguf": False})
        return settings, settings.blueprint()


def from_gguf(source: Source, header: GgufHeader) -> tuple[ModelSettings, Blueprint]:
    named = str(header.metadata.get("general.architecture", "unnamed"))
    architecture = next((a for a in ARCHITECTURES if named in a.gguf_names), None)
    if architecture is None:
        raise UnsupportedModelError(f"{source.name} has an unsupported architecture: {named:.100}; {_CHOICES}")
    keys = GgufKeys(source, header, named)
    with _naming_faults(source.name, f"the settings of {source.name} are"):
        config = architecture.from_gguf(keys)
        keys.refuse_unread()
        settings = architecture.model_validate(config | {"is_gguf": True})
        return settings, settings.blueprint()


def _check_quantization(name: str, scheme: object, architecture: type[ModelSettings]) -> None:
    method = scheme.get("quant_method", "an unnamed scheme") if isinstance(scheme, dict) else scheme
    if scheme and not (method == "mxfp4" and architecture.experts_transposed):
        raise UnsupportedModelError(
            f"{name} is already quantized with {method!s:.100} (quantization_config), which is not read; "
            "use a GGUF of it, or the unquantized model with spec.quantization"
        )


@contextmanager
def _naming_faults(name: str, subject: str) -> Iterator[None]:
    def unsupported(setting: object, value: object, cure: str = "use a model without that") -> UnsupportedModelError:
        return UnsupportedModelError(f"{name} sets {setting!s:.100} to {value!r:.100}, which is not supported; {cure}")

    try:
        yield
    except UnsupportedSettingError as error:
        raise unsupported(*error.args) from None
    except ValidationError as error:
        detail = error.errors()[0]
        setting = next((step for step in detail["loc"][::-1] if isinstance(step, str)), "settings")
        if detail["type"] == "literal_error":
            raise unsupported(
                setting, detail["input"], f"use a model where it is {detail['ctx']['expected']}"
            ) from None
        if detail["type"] in ("extra_forbidden", "none_required"):
            raise unsupported(setting, detail["input"]) from None
        raise ModelError(f"{subject} not valid: {setting}: {detail['msg']}") from None
    except (ValueError, ArithmeticError) as error:
        raise ModelError(f"{subject} not valid: {error}") from None
