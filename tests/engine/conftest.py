import functools

import pytest

from tests.engine.models import save_tiny_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(family, **overrides)` is the folder of a tiny model."""

    @functools.cache
    def save(family="llama", **overrides):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides)

    return save
