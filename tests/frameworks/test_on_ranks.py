"""Runs the tests in ranks/frameworks, and the frameworks' examples."""

import sys

import pytest
from launching import LAUNCHERS, ROOT, run


def suite(library, ranks, marks, **environment):
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    files = sorted(ROOT.glob("tests/ranks/frameworks/on_*.py"))
    command = [*LAUNCHERS[library](ranks), "-m", "pytest", *options, *files]
    assert run(command, **environment).count(" passed") == ranks


@pytest.mark.parametrize(("library", "ranks"), [("mpi", 1), ("torch", 2), ("mpi", 3), ("mpi", 4)])
def test_on_the_host(library, ranks):
    suite(
        library, ranks, "not gpu", DUNNAGE_TEST_COMPILER="inductor" if ranks == 2 else "aot_eager"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("library", LAUNCHERS)
def test_two_ranks_on_one_gpu(library):
    suite(library, 2, "gpu", DUNNAGE_TEST_COMPILER="inductor")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_without_the_framework_the_import_says_what_to_install(framework):
    code = f"""if True:
        import sys
        sys.modules["{framework}"] = None
        try:
            import dunnage.{framework}
        except ImportError as error:
            print(error)
    """
    assert f"pip install {framework}" in run([sys.executable, "-c", code])
