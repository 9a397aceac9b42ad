"""From a model's settings to its blueprint, or to a refusal that names what stands in the way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.architectures import ARCHITECTURES
from shardwright.model.blueprint import Blueprint
from shardwright.model.formats import fp8
from shardwright.model.formats.gguf import GgufHeader
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.formats.gguf_omissions import completed
from shardwright.model.pooling import headless_classes
from shardwright.model.settings import ModelSettings, UnsupportedSettingError
from shardwright.records import Json
from shardwright.sources import Source

_CHOICES = f"use one of {', '.join(architecture.title for architecture in ARCHITECTURES)}"


def from_config(
    name: str, config: Json, read_integers: Callable[[str], list[int] | None] = lambda ending: None
) -> tuple[ModelSettings, Blueprint]:
    """Describe the model that has this config.json. `read_integers` gives the settings that are in its tensors."""
    # A multimodal model keeps its language model's settings one level down.
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    architecture = _find_architecture(name, config, text_config)
    _check_quantization(name, fp8.scheme_of(config), architecture)
    overrides: Json = {setting: read_integers(ending) for setting, ending in architecture.settings_in_tensors.items()}
    overrides["is_gguf"] = False
    if config.get("tie_word_embeddings") is True:
        overrides["tie_word_embeddings"] = True
    with _as_model_errors(name, f"config.json of {name} is"):
        settings = architecture.model_validate(text_config | overrides)
        return settings, settings.blueprint()


def from_gguf(source: Source, header: GgufHeader) -> tuple[ModelSettings, Blueprint]:
    """Describe the model whose GGUF has this header."""
    gguf_name = str(header.metadata.get("general.architecture", "unnamed"))
    candidates = [known for known in ARCHITECTURES if gguf_name in known.gguf_names]
    if not candidates:
        raise UnsupportedModelError(f"{source.name} has an unsupported architecture: {gguf_name:.100}; {_CHOICES}")
    keys = GgufKeys(source, completed(source.name, header, gguf_name), gguf_name)
    architecture = next(known for known in candidates if known.describes_gguf(keys))
    with _as_model_errors(source.name, f"the settings of {source.name} are"):
        config = architecture.from_gguf(keys)
        keys.refuse_unread()
        settings = architecture.model_validate(config | {"is_gguf": True})
        return settings, settings.blueprint()


def _find_architecture(name: str, config: Json, text_config: Json) -> type[ModelSettings]:
    model_type = text_config.get("model_type")
    if text_config is not config and not model_type:
        model_type = f"{config.get('model_type')}_text"
    class_name = config.get("architectures") or None
    if isinstance(class_name, list):
        class_name = class_name[0]
    of_this_type = (known for known in ARCHITECTURES if model_type in known.model_types)
    architecture = next(
        (known for known in of_this_type if class_name in (None, *known.classes, *headless_classes(known.classes))),
        None,
    )
    auto_map = config.get("auto_map")
    own_class = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
    # Some models still carry the code that transformers has since taken in.
    if own_class and not (architecture and str(own_class).rpartition(".")[2] in architecture.classes):
        raise UnsupportedModelError(f"{name} needs its own code ({own_class!s:.100}), which is never run; {_CHOICES}")
    if architecture is None:
        raise UnsupportedModelError(
            f"{name} has an unsupported architecture: {class_name or 'unnamed'!s:.100} "
            f"(model_type {model_type!s:.100}); {_CHOICES}"
        )
    return architecture


def _check_quantization(name: str, scheme: object, architecture: type[ModelSettings]) -> None:
    method = scheme.get("quant_method", "an unnamed scheme") if isinstance(scheme, dict) else scheme
    is_fp8 = isinstance(scheme, dict) and fp8.is_fp8(scheme)
    if scheme and not is_fp8 and not (method == "mxfp4" and architecture.experts_transposed):
        raise UnsupportedModelError(
            f"{name} is already quantized with {method!s:.100} (quantization_config), which is not read; "
            "use a GGUF of it, a checkpoint that is all FP8, or the unquantized model with spec.quantization"
        )


@contextmanager
def _as_model_errors(name: str, subject: str) -> Iterator[None]:
    """Turn a failure to validate settings into an error that names the model and the setting."""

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
            cure = f"use a model where it is {detail['ctx']['expected']}"
            raise unsupported(setting, detail["input"], cure) from None
        if detail["type"] in ("extra_forbidden", "none_required"):
            raise unsupported(setting, detail["input"]) from None
        raise ModelError(f"{subject} not valid: {setting}: {detail['msg']}") from None
    except (ValueError, ArithmeticError) as error:
        raise ModelError(f"{subject} not valid: {error}") from None
