import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def _weight_cache(tmp_path_factory):
    """Out of the home folder, and written to however full this disk is."""
    folder = tmp_path_factory.mktemp("weight-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(folder))
        patch.setenv("SHARDWRIGHT_CACHE_RESERVE", "0")
        patch.delenv("SHARDWRIGHT_CACHE_SIZE", raising=False)
        yield
    shutil.rmtree(folder, ignore_errors=True)
