import re
import sys

import numpy as np
import pytest
from launching import LAUNCHERS, run, script

import dunnage as dn
from dunnage import pack


def test_each_line_gets_its_calls_and_kernels(device):
    u, out = dn.asarray(np.ones((8, 8)), device), dn.empty(8, "f8", device)
    plan, first = dn.Plan(u[:, 1]), sys._getframe().f_lineno
    with dn.profile() as outer:
        for _ in range(3):
            plan.pack(out)
        with dn.profile() as inner:
            pack(u[:, 2], out=out)
    plan.pack(out)
    assert (outer.kernels, inner.kernels, outer.exchanges, outer.bytes_sent) == (4, 1, 0, 0)
    assert re.search(rf"test_profiles.py:{first + 3} +Plan.pack +3 +[0-9.]+ +3 ", str(outer))
    assert re.search(rf"test_profiles.py:{first + 5} +pack +1 ", str(inner))
    assert "Plan.pack" not in str(inner)


def test_compilations_are_counted_once(monkeypatch):
    monkeypatch.setenv("DUNNAGE_CACHE_DIR", "")
    sums = dn.nbody.pairwise(lambda a, b: (a.x * b.x - a.x) * b.x * b.x - b.x / a.x)
    with dn.profile() as first:
        sums({"x": np.ones(3)})
    with dn.profile() as second:
        sums({"x": np.ones(3)})
    assert (first.compilations > 0, second.compilations) == (True, 0)
    assert "PairFunction.__call__" in str(second)


def test_a_profile_leaves_nothing_behind_and_changes_no_error():
    before = [(each.__code__, each.__kwdefaults__) for each in (pack, dn.Halo.pad)]
    with pytest.raises(TypeError, match=r"pack\(\) got an unexpected"), dn.profile():
        pack(np.ones(3), into=None)
    assert before == [(each.__code__, each.__kwdefaults__) for each in (pack, dn.Halo.pad)]
    # Code with a closure cannot be swapped, so such a call would be missing from the table.
    closures = [each.__qualname__ for each in dn.memory.public_functions if each.__closure__]
    assert all("Error" in name for name in closures)


def test_a_compiled_model_is_profiled_with_no_graph_break():
    torch, dt = pytest.importorskip("torch"), pytest.importorskip("dunnage.torch")
    halo = dn.Halo.split(4, 1)
    with dn.profile() as p:
        padded = torch.compile(lambda x: dt.pad(halo, x), backend="eager", fullgraph=True)
        assert padded(torch.ones(4)).tolist() == [0, 1, 1, 1, 1, 0]
        dt.pad(halo, torch.ones(4))
    assert re.search(r"test_profiles.py:\d+ +torch.pad +1 ", str(p))


@pytest.mark.parametrize("library", LAUNCHERS)
def test_the_whole_run_is_one_table_that_names_the_slowest_rank(tmp_path, library):
    code = """
        import time, dunnage as dn
        comm = dn.world()
        for _ in range(4):
            time.sleep(1.0 * (comm.rank == 1))
            comm.allreduce(1.0)
        dn.nbody.plummer(3)
    """
    output = run([*LAUNCHERS[library](3), script(tmp_path, code)], DUNNAGE_PROFILE="1")
    assert len(re.findall(r"job.py:6 +Communicator.allreduce +4 .* [02]\n", output)) == 1
    assert re.search("job.py:7 +plummer", output)
    assert "The slowest is rank 1" in output
