"""The chart's `policy`: the limits on what an InferenceCluster may ask for."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pydantic import ConfigDict, ValidationError

from shardwright.api.hub_names import hub_name
from shardwright.api.spec import Reference, Spec, shown_source
from shardwright.errors import ShardwrightError, SpecError
from shardwright.protocol.control import SOURCE_QUERY_FILE_VARIABLE
from shardwright.records import Record

VARIABLE = "SHARDWRIGHT_POLICY"
_ANY = ("*",)
# The names below are dangerous, so "*" does not cover them. A policy must name them.
_RUNS_CODE = (
    *("LD_*", "PYTHON*", "PATH", "HOME", "BROWSER", "BASH_ENV", "GCONV_PATH", "GLIBC_TUNABLES", "OPENSSL_*"),
    *("SHARDWRIGHT_GGML", "GGML_BACKEND_PATH", "VK_*", "XDG_*", "CUDA_INJECTION*"),
)
_TAKES_DEVICES = ("NVIDIA_*", "AMD_VISIBLE_DEVICES")  # the container runtime obeys these, whatever was requested
_SENDS_FILES = (SOURCE_QUERY_FILE_VARIABLE,)  # to the source's server, and that could be the pod's own key
_REDIRECTS = ("HF_ENDPOINT", "*_PROXY", "SSL_*", "SHARDWRIGHT_CACHE")  # only while sources are restricted
_OUR_SECRETS = ("*-links-????????", "*-operator-keys")
_RUNTIME_ANNOTATIONS = (
    *("*.security.alpha.kubernetes.io/*", "*.security.beta.kubernetes.io/*", "*.cni.cncf.io/*", "cni.*"),
    *("cdi.k8s.io/*", "io.kubernetes.cri*", "io.containerd.*", "io.katacontainers.*"),
)
# These have another controller use a Secret, run a configuration, share someone's address, or publish even a ClusterIP.
_CONTROLLER_ANNOTATIONS = (
    *("*secret*", "getambassador.io/*", "*/allow-shared-ip", "*lb-ipam-sharing-*", "lbipam.cilium.io/sharing-*"),
    *("tailscale.com/*", "service.cilium.io/global", "io.cilium/global-service"),
)
_UNCHECKED = (
    "{field}: {name} is not allowed in this cluster, where no admission policy checks that a spec's author may read "
    "it; have it added by name to the chart's policy.{policy_key}"
)


class NotAllowedError(SpecError):
    """The spec asks for something that the chart's policy does not allow."""

    reason = "NotAllowed"


class Restrictions(Record):
    """The chart's policy. Each field lists what a spec may name: prefixes for `sources`, patterns for the rest."""

    model_config = ConfigDict(extra="forbid")

    sources: tuple[str, ...] = _ANY
    env: tuple[str, ...] = _ANY
    secrets: tuple[str, ...] = _ANY
    config_maps: tuple[str, ...] = _ANY
    runtime_classes: tuple[str, ...] = _ANY
    priority_classes: tuple[str, ...] = _ANY
    tolerations: tuple[str, ...] = _ANY
    labels: tuple[str, ...] = _ANY
    annotations: tuple[str, ...] = _ANY
    service_types: tuple[str, ...] = _ANY
    service_types_without_keys: tuple[str, ...] = _ANY
    service_annotations: tuple[str, ...] = _ANY
    # The chart sets this where it cannot install the admission policy. "*" then covers no Secret or ConfigMap.
    unchecked_authors: bool = False

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> "Restrictions":
        try:
            return cls.model_validate_json(environment.get(VARIABLE) or "{}")
        except ValidationError as error:
            first = error.errors()[0]
            raise ShardwrightError(f"{VARIABLE} {first['loc']}: {first['msg']}; correct the chart's policy") from None

    def check(self, spec: Spec) -> None:
        """Raise NotAllowedError for the first thing in the spec that is not allowed."""
        pods = spec.pods
        needs_naming = [*_RUNS_CODE, *_TAKES_DEVICES, *_SENDS_FILES]
        if "*" not in self.sources:
            for field, source in spec.model.sources.items():
                if not any(_is_under(each, prefix) for each in _spellings(source) for prefix in self.sources):
                    raise _not_allowed(field, shown_source(source), "sources", self.sources)
            needs_naming += _REDIRECTS
        _check("spec.pods.env", [variable.name for variable in pods.env], "env", self.env, needs_naming)
        self._check_references(spec)
        self._check_service(spec)
        if runtime := pods.runtime_class_name:
            _check("spec.pods.runtimeClassName", [runtime], "runtimeClasses", self.runtime_classes)
        if priority := pods.priority_class_name:
            _check("spec.pods.priorityClassName", [priority], "priorityClasses", self.priority_classes, ["system-*"])
        for section, tolerations in (("placement", spec.placement.tolerations), ("gateway", spec.gateway.tolerations)):
            taints = [toleration.key or "*" for toleration in tolerations]
            _check(f"spec.{section}.tolerations", taints, "tolerations", self.tolerations)
        _check("spec.pods.labels", pods.labels, "labels", self.labels)
        _check("spec.pods.annotations", pods.annotations, "annotations", self.annotations, _RUNTIME_ANNOTATIONS)

    def _check_references(self, spec: Spec) -> None:
        # The chart's admission policy lists the same fields.
        sources = [variable.value_from for variable in spec.pods.env if variable.value_from]
        secrets = [spec.model.token_secret_ref, spec.model.query_secret_ref, spec.api_key_secret_ref]
        secret_names = _names([*secrets, *spec.pods.image_pull_secrets, *(each.secret_key_ref for each in sources)])
        config_map_names = _names(each.config_map_key_ref for each in sources)
        for field, names, policy_key, allowed, needs_naming in (
            ("a Secret's name", secret_names, "secrets", self.secrets, _OUR_SECRETS),
            ("a ConfigMap's name", config_map_names, "configMaps", self.config_maps, ()),
        ):
            _check(field, names, policy_key, allowed, needs_naming)
            for name in names if self.unchecked_authors else []:
                if not any(fnmatchcase(name, pattern) for pattern in allowed if pattern != "*"):
                    raise NotAllowedError(_UNCHECKED.format(field=field, name=name, policy_key=policy_key))

    def _check_service(self, spec: Spec) -> None:
        service = spec.service
        if service.is_exposed:
            _check("spec.service.type", [service.type], "serviceTypes", self.service_types)
            if not spec.api_key_secret_ref:
                field = "spec.service.type without spec.apiKeySecretRef"
                _check(field, [service.type], "serviceTypesWithoutKeys", self.service_types_without_keys)
        field = "spec.service.annotations"
        _check(field, service.annotations, "serviceAnnotations", self.service_annotations, _CONTROLLER_ANNOTATIONS)


def _names(references: Iterable[Reference | None]) -> list[str]:
    return [reference.name for reference in references if reference]


def _spellings(source: str) -> list[str]:
    """A tag or a pasted link is also allowed by a prefix of the hf:// source that it stands for."""
    name = hub_name(source)
    if name is None:
        return [source]
    return [] if name.climbs else [source, name.location]


def _is_under(source: str, prefix: str) -> bool:
    """Compare by whole path segments, so that hf://org does not let in hf://org-evil, nor a host a longer one."""
    path = source if source.startswith("pvc://") else source.partition("?")[0]
    segments = unquote(unquote(path)).replace("\\", "/").split("/")
    climbs = any(segment.partition(";")[0] == ".." for segment in segments)  # as a server might read it
    return not climbs and f"{path}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/")


def _check(
    field: str, names: Iterable[str], policy_key: str, allowed: tuple[str, ...], needs_naming: Iterable[str] = ()
) -> None:
    for name in names:
        patterns = list(allowed)
        # Case is ignored here, because https_proxy works as well as HTTPS_PROXY.
        if any(fnmatchcase(name.upper(), pattern.upper()) for pattern in needs_naming):
            patterns = [pattern for pattern in allowed if pattern != "*"]
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            raise _not_allowed(field, name, policy_key, allowed)


def _not_allowed(field: str, name: str, policy_key: str, allowed: tuple[str, ...]) -> NotAllowedError:
    current = 'where "*" does not cover it' if "*" in allowed else f"which is {json.dumps(allowed)}"
    return NotAllowedError(
        f"{field}: {name} is not allowed in this cluster; change it, "
        f"or have it added to the chart's policy.{policy_key}, {current}"
    )
