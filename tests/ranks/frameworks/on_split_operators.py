"""Every operation in PyTorch's own database is right on split tensors, or raises."""

import os
import warnings
from itertools import islice

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
from like_one_process import assert_close, random, split  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

# With 1, all operations run.
EVERY = int(os.environ.get("DUNNAGE_TEST_EVERY", "12"))
SAMPLES = int(os.environ.get("DUNNAGE_TEST_SAMPLES", "4"))
# Their values are random, or not defined.
OPEN = (
    "empty",
    "rand",
    "dropout",
    "normal",
    "uniform",
    "bernoulli",
    "resize",
    "jiterator",
    "multi_head",
)
OPERATIONS = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu") and not any(word in op.name for word in OPEN)
]


def outcome(op, sample, change):
    """The results, and the gradient of each argument."""

    def leaf(x):
        leaves.append(change(x.detach().clone()).requires_grad_(x.requires_grad))
        return leaves[-1]

    leaves = []
    first, args, kwargs = tree_map_only(
        torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs)
    )
    torch.manual_seed(0)
    results = tree_leaves(sample.output_process_fn_grad(op(first, *args, **kwargs)))
    smooth = [y for y in results if getattr(y, "requires_grad", False)]
    if smooth:
        sum((y * random(*y.shape, dtype=y.dtype)).sum().real for y in smooth).backward()
    return results, [x.grad for x in leaves]


def splitter(number):
    def change(x):
        if not (x.dim() and x.numel()) or x.layout is not torch.strided:
            return x
        return split(x, [-1, 0, (0, -1) if x.dim() > 1 else 0, x.dim() // 2][number % 4])

    return change


@pytest.mark.parametrize(
    "op", OPERATIONS[::EVERY], ids=lambda op: f"{op.name}.{op.variant_test_name}"
)
def test_an_operation_is_right_or_raises(op, record_property):
    samples = list(
        islice(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd), 60)
    )
    for number, sample in enumerate(samples[:: -max(1, len(samples) // SAMPLES)]):
        if sample.kwargs.get("dropout_p"):
            continue
        with warnings.catch_warnings(action="ignore"):
            try:
                theirs = outcome(op, sample, lambda x: x)
            except (RuntimeError, TypeError):
                continue
            try:
                ours = outcome(op, sample, splitter(number))
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                record_property("raised", repr(error))
                continue
        assert_close(ours, theirs, {"rtol": 1e-6, "atol": 1e-7}, sample.summary())
