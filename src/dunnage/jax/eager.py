"""Calls on concrete arrays. They compile nothing, since a particle code's shapes keep changing."""

from collections.abc import Callable, Sequence

import jax

from ..memory import LEGACY_STREAM, View, maker_like, view_of


def run_now(
    arrays: Sequence[jax.Array],
    shape: tuple[int, ...],
    run: Callable[[list[View], int | None], object],
) -> jax.Array:
    """Return a new array of `shape`, which `run` fills.

    `run` gets the views of the arrays and of the result, and on a GPU a stream.
    """
    arrays = jax.block_until_ready([jax.numpy.asarray(array) for array in arrays])
    views = list(map(view_of, arrays))
    new, finish = maker_like(arrays[0], views[0], shape)
    result, gpu = new(), views[0].gpu
    try:
        run([view.bare() for view in (*views, view_of(result))], LEGACY_STREAM if gpu else None)
    finally:
        if gpu is not None:
            gpu.synchronize(LEGACY_STREAM)
    assert finish is not None
    return finish(result)
