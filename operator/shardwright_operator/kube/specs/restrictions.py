"""What the chart's `policy` lets an InferenceCluster ask for."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pydantic import ConfigDict, ValidationError

from shardwright.api.spec import Spec, shown_source
from shardwright.errors import ShardwrightError, SpecError
from shardwright.records import Record

VARIABLE = "SHARDWRIGHT_POLICY"
_ANY = ("*",)
# What follows is not covered by "*": it must be named.
_RUNS_CODE = (
    *("LD_*", "PYTHON*", "PATH", "HOME", "BROWSER", "BASH_ENV", "GCONV_PATH", "GLIBC_TUNABLES", "OPENSSL_*"),
    *("SHARDWRIGHT_GGML", "GGML_BACKEND_PATH", "VK_*", "XDG_*", "CUDA_INJECTION*"),
)
_TAKES_DEVICES = ("NVIDIA_*", "AMD_VISIBLE_DEVICES")  # the container runtime obeys these, whatever was requested
_REDIRECTS = ("HF_ENDPOINT", "*_PROXY", "SSL_*", "SHARDWRIGHT_CACHE")  # only while sources are restricted
_OUR_SECRETS = ("*-links-????????", "*-operator-keys")
_RUNTIME_ANNOTATIONS = (
    *("*.security.alpha.kubernetes.io/*", "*.security.beta.kubernetes.io/*", "*.cni.cncf.io/*", "cni.*"),
    *("cdi.k8s.io/*", "io.kubernetes.cri*", "io.containerd.*", "io.katacontainers.*"),
)


class NotAllowedError(SpecError):
    reason = "NotAllowed"


class Restrictions(Record):
    model_config = ConfigDict(extra="forbid")

    sources: tuple[str, ...] = _ANY  # prefixes; the others are patterns
    env: tuple[str, ...] = _ANY
    secrets: tuple[str, ...] = _ANY
    config_maps: tuple[str, ...] = _ANY
    runtime_classes: tuple[str, ...] = _ANY
    priority_classes: tuple[str, ...] = _ANY
    tolerations: tuple[str, ...] = _ANY
    labels: tuple[str, ...] = _ANY
    annotations: tuple[str, ...] = _ANY

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Restrictions":
        try:
            return cls.model_validate_json(environment.get(VARIABLE) or "{}")
        except ValidationError as error:
            first = error.errors()[0]
            raise ShardwrightError(f"{VARIABLE} {first['loc']}: {first['msg']}; correct the chart's policy") from None

    def check(self, spec: Spec) -> None:
        source, pods = spec.model.source, spec.pods
        if "*" not in self.sources and not any(_is_under(source, prefix) for prefix in self.sources):
            raise _refusal("spec.model.source", shown_source(source), "sources", self.sources)
        named = (*_RUNS_CODE, *_TAKES_DEVICES, *(() if "*" in self.sources else _REDIRECTS))
        _check("spec.pods.env", [variable.name for variable in pods.env], "env", self.env, named)
        origins = [variable.value_from for variable in pods.env if variable.value_from]
        secrets = [spec.model.token_secret_ref, spec.api_key_secret_ref, *pods.image_pull_secrets]
        secrets += [origin.secret_key_ref for origin in origins]
        _check("a Secret's name", [secret.name for secret in secrets if secret], "secrets", self.secrets, _OUR_SECRETS)
        maps = [origin.config_map_key_ref.name for origin in origins if origin.config_map_key_ref]
        _check("a ConfigMap's name", maps, "configMaps", self.config_maps)
        if runtime := pods.runtime_class_name:
            _check("spec.pods.runtimeClassName", [runtime], "runtimeClasses", self.runtime_classes)
        if priority := pods.priority_class_name:
            _check("spec.pods.priorityClassName", [priority], "priorityClasses", self.priority_classes, ["system-*"])
        taints = [toleration.key or "*" for toleration in spec.placement.tolerations]
        _check("spec.placement.tolerations", taints, "tolerations", self.tolerations)
        _check("spec.pods.labels", pods.labels, "labels", self.labels)
        _check("spec.pods.annotations", pods.annotations, "annotations", self.annotations, _RUNTIME_ANNOTATIONS)


def _is_under(source: str, prefix: str) -> bool:
    """By whole steps, so that hf://org does not let in hf://org-evil, nor a host a longer one."""
    path = source if source.startswith("pvc://") else source.partition("?")[0]
    steps = unquote(unquote(path)).replace("\\", "/").split("/")
    climbs = any(step.partition(";")[0] == ".." for step in steps)  # as a server might read it
    return not climbs and f"{path}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/")


def _check(field: str, names: Iterable[str], value: str, allowed: tuple[str, ...], named: Iterable[str] = ()) -> None:
    for name in names:
        must_be_named = any(fnmatchcase(name.upper(), pattern.upper()) for pattern in named)  # as for https_proxy
        if not any(fnmatchcase(name, pattern) for pattern in allowed if not (must_be_named and pattern == "*")):
            raise _refusal(field, name, value, allowed)


def _refusal(field: str, name: str, value: str, allowed: tuple[str, ...]) -> NotAllowedError:
    now = 'where "*" does not cover it' if "*" in allowed else f"which is {json.dumps(allowed)}"
    return NotAllowedError(
        f"{field}: {name} is not allowed in this cluster; change it, "
        f"or have it added to the chart's policy.{value}, {now}"
    )
