import functools
import os
import re
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The tests neither read nor fill the user's own cache. Those that they start share theirs.
_cache = tempfile.TemporaryDirectory(prefix="dunnage-tests-")
os.environ["DUNNAGE_CACHE_DIR"] = os.environ.setdefault("DUNNAGE_TEST_CACHE", _cache.name)
# PyTorch's threads spin while they wait, which takes minutes beside other tests.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DUNNAGE_TEST_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda:0", marks=pytest.mark.gpu)


@functools.cache
def why_no_gpu():
    from dunnage.memory import DeviceError, real_gpus

    try:
        real_gpus()
    except DeviceError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


def refuse_needless_skip(report):
    installed = os.environ.get("DUNNAGE_TEST_INSTALLED", "").split()
    lacking = re.search(r"(?:could not import '|needs )(\w+)", str(report.longrepr))
    if report.skipped and lacking and lacking[1] in installed:
        report.outcome, report.longrepr = "failed", f"skipped, though {lacking[1]} is installed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_needless_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_needless_skip((yield))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored, which children inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def pytest_unconfigure():
    _cache.cleanup()


@pytest.fixture(params=["cpu", "sim:0", CUDA], scope="session")
def device(request):
    return request.param


@pytest.fixture(params=["sim:0", CUDA], scope="session")
def gpu(request):
    return request.param
