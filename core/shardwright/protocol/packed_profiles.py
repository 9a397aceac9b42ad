"""A model's profile as short text. Most layers are alike, so it takes under a kilobyte where the JSON takes fifty."""

import zlib
from base64 import b64decode, b64encode
from functools import lru_cache

from shardwright.model.profile import ModelProfile


def packed(profile: ModelProfile) -> str:
    return b64encode(zlib.compress(profile.model_dump_json(by_alias=True, exclude_none=True).encode())).decode()


@lru_cache(maxsize=256)
def unpacked(text: str) -> ModelProfile | None:
    """Returns None if the text is damaged."""
    try:
        return ModelProfile.model_validate_json(zlib.decompress(b64decode(text)))
    except (ValueError, zlib.error):
        return None
