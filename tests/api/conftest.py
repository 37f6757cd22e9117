import pytest

from tests.cli.conftest import data, model, shoal  # noqa: F401
from tests.grpo.conftest import policy  # noqa: F401
from tests.support import read_lines


@pytest.fixture
def rows(data):  # noqa: F811
    return read_lines(data)


@pytest.fixture
def given(model, data, tmp_path):  # noqa: F811
    """Keywords for a short run of the tiny model."""
    return {"model": model, "data": data, "out": tmp_path / "run", "device": "cpu", "steps": 3, "lr": 1e-3}


def as_flags(keywords):
    return [word for name, value in keywords.items() for word in (f"--{name.replace('_', '-')}", value)]
