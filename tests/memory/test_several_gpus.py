"""Which of a node's GPUs a rank uses, with a driver that stands in for eight."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import dunnage as dn
from dunnage.cli import main
from dunnage.memory.devices import cuda, registry


@pytest.fixture
def opened(monkeypatch):
    """The GPUs that get a context. GPU 1 is the current one."""
    ordinals = []
    driver = SimpleNamespace(
        cuDeviceGetCount=lambda: (0, 8),
        cuCtxGetDevice=lambda: (0, 1),
        cuDeviceGetName=lambda *_: (0, b"A card\0"),
        cuDeviceTotalMem=lambda _: (0, 1 << 30),
        cuDeviceGetAttribute=lambda *_: (0, 9),
        CUdevice_attribute=type("Names", (), {"__getattr__": lambda self, name: name})(),
    )
    monkeypatch.setattr(cuda, "driver", lambda: driver)
    monkeypatch.setattr(registry, "open_gpu", lambda n, **_: ordinals.append(n))
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    registry._parsed.cache_clear()
    yield ordinals
    registry._parsed.cache_clear()


def test_cuda_with_no_number_is_the_current_gpu(opened, monkeypatch):
    assert registry.parse_device("cuda").name == "cuda:1"
    chosen = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 5)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=chosen))
    assert registry.parse_device("cuda").name == "cuda:5"


def test_flux_numbers_a_nodes_ranks_though_slurm_has_started_it(opened, monkeypatch):
    monkeypatch.setenv("FLUX_TASK_LOCAL_ID", "3")
    monkeypatch.setenv("SLURM_LOCALID", "0")
    assert registry.parse_device("cuda:local").name == "cuda:3"


def test_info_lists_the_gpus_and_opens_none(opened, capsys):
    with pytest.raises(SystemExit):
        main(["info"])
    assert (capsys.readouterr().out.count("A card, 1 GiB"), opened) == (8, [])


def test_a_consumer_on_a_stream_of_its_own_is_waited_for_whoever_calls(gpu):
    """As JAX is, which names one stream and works on another."""
    ones, array = dn.asarray(np.ones(1 << 20), gpu), dn.asarray(np.zeros(1 << 20), gpu)
    named, working = dn.Stream(gpu), dn.Stream(gpu)
    array.__dlpack__(stream=named.__cuda_stream__()[1])
    # Without the array itself, so that nothing tells it of this work.
    interface = {"version": 3, "shape": array.shape, "typestr": "<f8"}
    interface["data"] = (dn.address(array), False)
    dn.copy(SimpleNamespace(__cuda_array_interface__=interface), ones, working)
    assert dn.asarray(array, "cpu").all()
