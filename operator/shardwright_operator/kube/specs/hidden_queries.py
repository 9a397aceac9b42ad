"""Keeps a query that is written in a source of the spec out of status, where a hash of it stands in.

A model is healed from the sources in its status, which may be older than the spec's. So the queries that status still
refers to are noted on the ConfigMap, whose assignment has them anyway.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardwright.api.spec import shown_source
from shardwright.records import Json, digest

NOTE = "shardwright.dev/sources"  # an annotation: a list of the sources that status hides
_HIDDEN = re.compile(r"[^?]*\?hidden-[0-9a-f]+")


def hidden(data: Json) -> Json:
    """Return a spec or a status with a hash in place of each source's query."""
    result: Json = _map_sources(data, _hide)
    return result


class HiddenQueries:
    """The whole sources behind those in one InferenceCluster's status."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}  # by their hidden forms

    def restored(self, cluster: Json, note: str | None) -> Json:
        """Return its status with the queries put back. A source whose query is lost stays as it is."""
        status = cluster.get("status", {})
        candidates = [*self._known.values(), *_sources_with_queries([cluster["spec"], status])]
        with suppress(ValueError, TypeError):  # someone has edited the note
            candidates += [source for source in json.loads(note or "[]") if isinstance(source, str)]
        known = {_hide(source): source for source in candidates if _hide(source) != source}
        result: Json = _map_sources(status, lambda source: known.get(source, source))
        self._known = {_hide(source): source for source in _sources_with_queries([cluster["spec"], result])}
        return result

    @property
    def notes(self) -> dict[str, str]:
        """The annotations from which a later operator can restore the same."""
        return {NOTE: json.dumps(sorted(self._known.values()))} if self._known else {}


def _hide(source: str) -> str:
    shown = shown_source(source)
    return source if shown == source or _HIDDEN.fullmatch(source) else f"{shown}?hidden-{digest(source)}"


def _sources_with_queries(data: Any) -> list[str]:
    sources: list[str] = []
    _map_sources(data, sources.append)
    return [source for source in sources if _hide(source) != source]


def _map_sources(data: Any, change: Callable[[str], object], parent: str = "") -> Any:
    """Copy JSON, with each `model.source` and `draft.source` in it changed."""
    if isinstance(data, list):
        return [_map_sources(item, change) for item in data]
    if not isinstance(data, dict):
        return data
    copy = {key: _map_sources(value, change, key) for key, value in data.items()}
    if parent in ("model", "draft") and isinstance(data.get("source"), str):
        copy["source"] = change(data["source"])
    return copy
