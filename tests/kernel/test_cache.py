import os

import pytest
from processes import finish, output_of, start

from dunnage.kernel import cache

PACK = """
    import numpy as np, dunnage as dn
    from dunnage.kernel import counts
    view = np.arange(60).reshape(6, 10)[:, 1:4]
    assert dn.pack(view).tobytes() == view.tobytes()
    print(counts["compiled"], counts["fetched"])
"""


def test_a_second_process_compiles_nothing(tmp_path):
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path) == "4 0"
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path) == "0 4"
    folder = tmp_path / "kernels"
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()])


def test_many_ranks_fill_one_cache_at_once(tmp_path):
    for rank in [start(PACK, DUNNAGE_CACHE_DIR=tmp_path / "new") for _ in range(6)]:
        finish(rank)
    assert len(os.listdir(tmp_path / "new" / "kernels")) == 4
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path / "new") == "0 4"


def test_damaged_entries_are_compiled_again(tmp_path):
    output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path)
    flipped, cut, *_ = (tmp_path / "kernels").iterdir()
    entry = bytearray(flipped.read_bytes())
    entry[200] ^= 4
    flipped.write_bytes(entry)
    cut.write_bytes(cut.read_bytes()[:10])
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path) == "2 2"
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path) == "0 4"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="DUNNAGE_CPU names x86 levels")
def test_another_processor_gets_other_entries(tmp_path):
    output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path, DUNNAGE_CPU="")
    assert output_of(PACK, DUNNAGE_CACHE_DIR=tmp_path, DUNNAGE_CPU="x86-64-v2") == "4 0"


def test_a_home_that_cannot_be_written_only_costs_time():
    code = "import os; del os.environ['DUNNAGE_CACHE_DIR']\n" + PACK.replace("\n    ", "\n")
    assert output_of(code, HOME="/proc/self", XDG_CACHE_HOME="") == "4 0"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUNNAGE_CACHE_DIR", str(tmp_path))
    return cache.cache_folder()


def test_an_entry_under_another_name_is_refused(folder):
    cache.keep("a", b"code")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert cache.fetch("b") is None


@pytest.mark.parametrize("name", [".", "a.kernel"])
def test_what_others_can_write_is_not_trusted(folder, name):
    cache.keep("a", b"code")
    assert cache.fetch("a") == b"code"
    (folder / name).chmod(0o777)
    assert cache.fetch("a") is None


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 200_000)
    (folder / "notes.txt").write_text("not ours")
    for number in range(100):
        cache.keep(str(number), bytes(10_000))
        os.utime(folder / f"{number}.kernel", (number, number))
        assert cache.fetch("0") is not None
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 200_000
    assert cache.fetch("1") is None
    assert (folder / "notes.txt").exists()
