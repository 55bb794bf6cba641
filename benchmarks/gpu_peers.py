"""PyTorch's and JAX's compilers at their best, each checked before it is timed."""

import os

import cupy as cp
import jax
import torch

# JAX would take most of the GPU's memory for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)

STREAM = torch.cuda.Stream()
CUPY_STREAM = cp.cuda.Stream.from_external(STREAM)


def waited(function):
    def run():
        function()
        STREAM.synchronize()

    return run


def graphed(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=STREAM):
        function()
    return graph.replay


def same_bytes(first, second):
    return torch.equal(*(t.contiguous().reshape(-1).view(torch.uint8) for t in (first, second)))


def compiled(function, arguments, expected=None):
    """torch.compile for these very shapes, replayed from a CUDA graph that holds its result."""
    torch.compiler.reset()
    function = torch.compile(function, dynamic=False, fullgraph=True)
    assert expected is None or same_bytes(function(*arguments), expected)
    replay = graphed(lambda: function(*arguments))
    return lambda keep=(function, arguments): replay()


def jitted(function, arguments, expected, in_place=False):
    """jax.jit on copies of the tensors, and the wait. `in_place` donates the first argument."""
    arrays = jax.tree.map(lambda tensor: jax.numpy.from_dlpack(tensor.clone()), list(arguments))
    STREAM.synchronize()
    function = jax.jit(function, donate_argnums=(0,) * in_place)

    def run():
        result = jax.block_until_ready(function(*arrays))
        if in_place:
            arrays[0] = result
        return result

    for theirs, ours in zip(jax.tree.leaves(run()), jax.tree.leaves(expected), strict=True):
        assert same_bytes(torch.from_dlpack(theirs), ours)
    return run
