"""What help() and annotations offer of sums over pairs."""

import doctest

import numpy as np
import pytest
from processes import output_of

import dunnage as dn


@pytest.mark.parametrize("kind", [dn.nbody.PairFunction, dn.nbody.NearFunction])
def test_the_example_of_a_kernels_call_runs(kind):
    finder, names = doctest.DocTestFinder(), {"np": np, "dn": dn}
    (example,) = finder.find(kind.__call__, module=False, globs=names)
    assert doctest.DocTestRunner().run(example) == (0, 2)


def test_the_types_of_upper_floors_load_when_they_are_asked_for():
    code = """
        import sys, dunnage as dn
        print("dunnage.pairs" in sys.modules, "BodySet" in dir(dn.typing), hasattr(dn.typing, "x"))
        from dunnage.typing import *
        print(bool(Address | BodySet | Json | Constant | None))
    """
    assert output_of(code).splitlines() == ["False True False", "True"]
