import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    return request.param


@pytest.fixture(autouse=True)
def _same_random_state():
    pytest.importorskip("torch").manual_seed(0)
