"""Kubernetes quantities in, readable sizes out."""

import re
from decimal import Decimal

KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))

_SUFFIXES = {
    **{unit: Decimal(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], start=-3)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:([eE][-+]?[0-9]{1,2})|([a-zA-Z]{0,2}))")


def parse_quantity(text: object) -> Decimal:
    """Read a quantity that is not negative, such as `24Gi`, `500m` or `1e9`. Raises ValueError."""
    match = _QUANTITY.fullmatch(str(text))
    if not match or (match[3] or "") not in _SUFFIXES:
        raise ValueError(f"{text!r} is not a quantity such as 24Gi")
    return Decimal(match[1] + (match[2] or "")) * _SUFFIXES[match[3] or ""]


def format_bytes(size: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
