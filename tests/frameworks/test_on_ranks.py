"""Runs the tests in ranks/frameworks, and the frameworks' examples."""

import sys

import pytest
from launching import LAUNCHERS, ROOT, finish, run, start

# With more ranks than cores, and beside other tests, these take minutes.
pytestmark = pytest.mark.timeout(600)


def suite(library, ranks, marks, names=("jax", "torch"), **environment):
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    files = [ROOT / f"tests/ranks/frameworks/on_{name}.py" for name in names]
    command = [*LAUNCHERS[library](ranks), "-m", "pytest", *options, *files]
    assert finish(start(command, **environment), seconds=570).count(" passed") == ranks


@pytest.mark.parametrize(("library", "ranks"), [("mpi", 1), ("torch", 2), ("mpi", 3), ("mpi", 4)])
def test_on_the_host(library, ranks):
    suite(
        library, ranks, "not gpu", DUNNAGE_TEST_COMPILER="inductor" if ranks == 2 else "aot_eager"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("library", LAUNCHERS)
def test_two_ranks_on_one_gpu(library):
    suite(library, 2, "gpu", DUNNAGE_TEST_COMPILER="inductor")


@pytest.mark.parametrize(
    ("library", "ranks", "names"),
    [
        ("torch", 2, "training aliases"),
        ("mpi", 3, "rules"),
        ("mpi", 3, "models operators"),
        ("torch", 4, "training rules"),
        pytest.param("torch", 2, "training aliases rules models", marks=pytest.mark.gpu),
    ],
)
def test_split_tensors(library, ranks, names, request):
    marks = "gpu" if request.node.get_closest_marker("gpu") else "not gpu"
    compiler = "inductor" if ranks == 2 else "aot_eager"
    files = [f"split_{name}" for name in names.split()]
    # PyTorch's database draws some samples from a set, whose order all ranks must share.
    suite(library, ranks, marks, files, DUNNAGE_TEST_COMPILER=compiler, PYTHONHASHSEED="0")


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
