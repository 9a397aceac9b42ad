import os
import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """The weight cache is out of the home folder, and written to however full this disk is."""
    folder = tmp_path_factory.mktemp("weight-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(folder))
        patch.setenv("SHARDWRIGHT_CACHE_RESERVE", "0")
        patch.delenv("SHARDWRIGHT_CACHE_SIZE", raising=False)
        # The tests start well over a hundred Python processes, and each would compile our packages again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        if os.environ.get("SHARDWRIGHT_TEST_DEVICE") != "gpu":  # the same results, whether or not this machine has one
            patch.setenv("SHARDWRIGHT_GPU", "off")
        if "PYTEST_XDIST_WORKER" in os.environ:  # threads that share cores with another test wait for each other
            patch.setenv("SHARDWRIGHT_THREADS", "1")
            patch.setenv("OPENBLAS_NUM_THREADS", "1")  # numpy's would spin in every process that starts
        yield
    shutil.rmtree(folder, ignore_errors=True)
