"""What stands in for a commit where a server has none: a fingerprint of each file that was read."""

from shardwright.sources.disk_cache.cache import key_of
from shardwright.sources.http.remote_file import FileFacts

PREFIX = "files-"  # then, with dots between, 6 hex digits for each file's name and 10 for its version
_NAME = 6


class Pins:
    def __init__(self, commit: str | None) -> None:
        self._given = commit
        self._pins = set(commit.removeprefix(PREFIX).split(".")) if commit else set()

    @property
    def commit(self) -> str | None:
        return self._given or (PREFIX + ".".join(sorted(self._pins)) if self._pins else None)

    def holds(self, file: str, facts: FileFacts) -> bool:
        return _pin(file, facts) in self._pins

    def admit(self, file: str, facts: FileFacts) -> bool:
        """False if the file was another when the commit was made. One that was not read then is taken as it is."""
        pin = _pin(file, facts)
        if not self._given:
            self._pins.add(pin)
        return pin in self._pins or not any(other[:_NAME] == pin[:_NAME] for other in self._pins)


def _pin(file: str, facts: FileFacts) -> str:
    return key_of(file)[:_NAME] + key_of(facts.status == 200, facts.size, facts.validator)[:10]
