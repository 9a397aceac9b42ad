"""Fixtures that several folders of tests share."""

import functools

import pytest

from tests.support import architectures


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A case's folder, and its logits by transformers."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, architectures.save(architectures.CASES[name], folder)

    return save
