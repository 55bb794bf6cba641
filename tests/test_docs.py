"""Every example in the manual runs. The Python examples of a page share their names."""

import doctest
import importlib
import inspect
import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import public
import pytest
from launching import mpiexec, run, script, torchrun

import dunnage as dn
from dunnage.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


RELEASED = json.loads((ROOT / "tests/samples/manual-0.1.json").read_text())
EXAMPLES = {page.name: examples(page) for page in PAGES if examples(page)}
EXAMPLES |= {f"0.1-{page}": listed for page, listed in RELEASED.items()}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, gpu, tmp_path, monkeypatch):
    """Those of the released manual too."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in re.findall(r"(?:from|import) (mpi4py|torch|jax)\b", "".join(EXAMPLES[page])):
        pytest.importorskip(name)
    names = {}
    for example in EXAMPLES[page]:
        if "import cupy" in example and gpu.startswith("sim"):
            continue
        exec(compile(example.replace("cuda:0", gpu), page, "exec"), names)


def test_the_first_model_has_the_same_losses_on_three_ranks(tmp_path):
    job = script(tmp_path, "".join(EXAMPLES["first-model.md"]))
    three, one = (
        list(map(float, re.findall(r"^\d (0\.\d+)", run([*launcher, job]), re.MULTILINE)))
        for launcher in (torchrun(3), [sys.executable])
    )
    assert len(one) == 5
    assert three == pytest.approx(one, rel=1e-4)


def test_the_tutorial_runs_on_four_ranks(tmp_path):
    pytest.importorskip("torch")
    code = "".join(examples(ROOT / "docs/tutorial.md")).replace("cuda:0", "sim:0")
    job = script(tmp_path, code + "print('blocks', halo.ranks, flush=True)")
    assert run([*mpiexec(4), job]).count("(2, 2)") == 4


def test_the_commands_run(tmp_path, monkeypatch):
    """In one process, briefly, and on ports of our own."""
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    for name in ("u.npy", "v.npy"):
        np.save(name, np.ones((5, 4)))
    np.save("film.npy", np.zeros((2, 4, 6, 3), "u1"))
    Path("restart.dat").write_bytes(bytes(128 + 28))
    dn.nbody.write("bodies.csv", dn.nbody.plummer(20))
    text = "".join(page.read_text() for page in PAGES)
    lines = re.findall(r"^(?:mpiexec -n 2 )?dunnage (.*)", text, re.MULTILINE)
    brief = {"receive": ["--timeout", "0"], "nbody": ["--steps", "1"]}
    with dn.udp.Receiver() as rx:
        for line in lines:
            if line.startswith("run "):
                continue
            words = shlex.split(line.replace(":5004", f":{rx.address[1]}").replace(" 5004", " 0"))
            with pytest.raises(SystemExit) as stop:
                main(words + brief.get(words[0], []))
            assert stop.value.code == 0, line
        shapes = [rx.receive(10).shape for _ in range(4)]
    # The example of unpack has replaced u.npy by then.
    assert shapes == [(5, 2), (3, 4), (16384, 3), (16384, 3)]


def test_the_run_commands_run(tmp_path):
    (solver := tmp_path / "solver.py").write_text(examples(ROOT / "README.md")[0])
    text = "".join(page.read_text() for page in PAGES).replace("solver.py", str(solver))
    mpiexec(2)
    for line in re.findall(r"^dunnage (run [^#\n]*)", text, re.MULTILINE):
        run(
            [
                sys.executable,
                "-m",
                "dunnage",
                *line.replace("cuda", "sim").replace("-n 8", "-n 2").split(),
            ]
        )


def documented():
    for module in public.MODULES:
        for name in module.__all__:
            thing = getattr(module, name)
            members = dir(thing) if inspect.isclass(thing) else []
            for each in (
                thing,
                *(getattr(thing, m) for m in members if m[0] != "_" or m in public.DESCRIBED),
            ):
                if callable(each) and ">>>" in (each.__doc__ or ""):
                    yield each


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", list(documented()), ids=lambda each: each.__qualname__)
def test_the_examples_in_docstrings_run(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_docstrings(function, vars(dn) | vars(dn.nbody) | vars(dn.udp) | {"dn": dn})


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_frameworks_docstrings_run(framework):
    pytest.importorskip(framework)
    module = importlib.import_module(f"dunnage.{framework}")
    for name in module.__all__:
        run_docstrings(getattr(module, name), vars(module))


@pytest.mark.parametrize("name", ["configure", "ndarray", "store", "synchronize"])
def test_the_docstrings_of_our_numpy_run(name):
    run_docstrings(getattr(importlib.import_module("dunnage.numpy"), name), {})


def run_docstrings(function, names):
    names = {**names, "np": np}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder(recurse=False).find(function, module=False, globs=names):
        runner.run(example)
    assert (runner.failures, bool(runner.tries)) == (0, True)
