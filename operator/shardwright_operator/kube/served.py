"""The served spec's way through status. The operator signs a recipe, since whoever writes status could forge one."""

import hmac
import json
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from shardwright.api.manifest import parse_spec
from shardwright.api.spec import Spec
from shardwright.api.status import ServedSpec
from shardwright.errors import SpecError
from shardwright.records import Json
from shardwright_operator.kube.specs.recipes import Recipe, asked_of_workers
from shardwright_operator.kube.specs.restrictions import Restrictions

Signer = Callable[[str], list[str]]  # gives every signature of a text that is valid, the one to store first
_SIGNATURE = "signature"


@dataclass(frozen=True)
class AllowedServedSpec:
    """What the chart's policy still allows of status.served."""

    spec: Spec
    pods_digest: str
    recipe: Recipe | None  # None if status has none that this operator can trust


def allowed_spec(data: Json, policy: Restrictions) -> Spec:
    """Parse a spec. Raises SpecError if it is invalid, or may not run in this cluster."""
    spec = parse_spec(data)
    for field, source in spec.model.sources.items():
        if source.startswith("file://"):
            raise SpecError(f"{field}: file:// is for shardwright run; in a cluster use pvc://, hf:// or https://")
    policy.check(spec)
    return spec


def signed(recipe: Recipe, sign: Signer) -> Json:
    """Return the recipe as status keeps it."""
    body = recipe.to_json()
    return body | {_SIGNATURE: sign(_canonical(body))[0]}


def read_served(served: ServedSpec, policy: Restrictions, sign: Signer) -> AllowedServedSpec | None:
    """Return the served spec, unless the chart's policy refuses it now."""
    try:
        spec = allowed_spec(served.spec, policy)
    except SpecError:
        return None
    if served.model.source != spec.model.source:  # which is the one that the policy has checked
        return None
    recipe = _verified(served.pods or {}, sign)
    # The policy has checked the spec, so the recipe must be that spec's, and not one from when more was allowed.
    if recipe and (recipe.digest, recipe.asked) != (served.pods_digest, asked_of_workers(spec)):
        recipe = None
    return AllowedServedSpec(spec, served.pods_digest, recipe)


def _verified(stored: Json, sign: Signer) -> Recipe | None:
    body = {key: value for key, value in stored.items() if key != _SIGNATURE}
    given = str(stored.get(_SIGNATURE)).encode()
    if not any(hmac.compare_digest(given, valid.encode()) for valid in sign(_canonical(body))):
        return None
    try:
        return Recipe.model_validate(body)
    except ValidationError:  # a later version wrote it
        return None


def _canonical(body: Json) -> str:
    return json.dumps(body, sort_keys=True)
