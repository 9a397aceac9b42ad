"""Reading the HTTP headers that downloads depend on. A server may send anything."""

import re
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

LONGEST_WAIT = 60.0
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})", re.IGNORECASE)


@dataclass(frozen=True)
class ServedRange:
    start: int
    end: int  # exclusive
    size: int  # of the whole file


def content_range(text: str) -> ServedRange | None:
    if not (match := _CONTENT_RANGE.fullmatch(text.strip())):
        return None
    first, last, size = map(int, match.groups())
    return ServedRange(first, last + 1, size) if first <= last < size else None


def count(text: str) -> int | None:
    return int(text.strip()) if re.fullmatch("[0-9]{1,18}", text.strip()) else None


def retry_after(text: str, now: float) -> float:
    """Seconds, from a number or a date, within LONGEST_WAIT. 0 if it is neither."""
    seconds: float | None = count(text)
    if seconds is None:
        try:
            date = parsedate_to_datetime(text)
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
        except (ValueError, OverflowError, IndexError):
            return 0
    return min(max(seconds, 0), LONGEST_WAIT)
