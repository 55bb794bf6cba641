"""Every Python example in the manual runs. The examples of a page share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, gpu):
    if "mpi4py import" in "".join(examples(page)):
        pytest.importorskip("mpi4py")
    names = {}
    for example in examples(page):
        if "import cupy" in example and gpu.startswith("sim"):
            continue
        exec(compile(example.replace("cuda:0", gpu), page.name, "exec"), names)
