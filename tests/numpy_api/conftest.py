import os

import pytest

import dunnage.numpy as dnp
from dunnage.numpy.recording.settings import settings

DEVICES = os.environ.get("DUNNAGE_TEST_DEVICES", "cpu sim:0 cuda:0").split()


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.gpu] * ("cuda" in name)) for name in DEVICES],
    scope="session",
)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def restored_settings():
    before = settings.default.device, settings.split_bytes
    yield
    dnp.configure(*before)
    dnp.synchronize()


@pytest.fixture
def xp(device):
    """`dunnage.numpy`, with every array on the fused path of each device."""
    dnp.configure(device, 0)
    return dnp


@pytest.fixture
def large(device):
    """`dunnage.numpy` on each device, where arrays of under 1 KiB stay with NumPy."""
    dnp.configure(device, 1024)
    return dnp
