import functools

import pytest

from tests.train import toy


@pytest.fixture(scope="session")
def calm(tmp_path_factory):
    """`calm(exact)` is the outcome of the toy job on one undisturbed worker."""

    @functools.cache
    def outcome(exact):
        folder = tmp_path_factory.mktemp("calm")
        toy.trainer(folder, 1, loop={"deterministic": exact}).fit()
        return toy.Outcome.of(folder)

    return outcome


@pytest.fixture(params=[False, True], ids=["rounded", "exact"])
def exact(request):
    return request.param
