import pytest


@pytest.fixture(params=[False, True], ids=["rounded", "exact"])
def exact(request):
    return request.param
