"""Reading the text of a file that a person saved."""

import webencodings  # type: ignore[import-untyped]


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or what a byte order mark names: PowerShell's `>` writes UTF-16. Raises UnicodeDecodeError."""
    text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    return text
