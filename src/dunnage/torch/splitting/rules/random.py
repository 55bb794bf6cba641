"""Random numbers. All ranks draw the same seed, and each adds its rank to generate its block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import NoRuleError
from ..layouts import layout_of
from ..tensors import wrap


@torch.library.custom_op("dunnage::drawn", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _drawn(like: Tensor, seed: Tensor, rank: int, normal: bool, dtype: torch.dtype) -> Tensor:
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph would replay the same random numbers of a split tensor")
    # The host's generator takes only the low 32 bits.
    generator = torch.Generator(like.device).manual_seed(int(seed) + rank * 0x9E3779B1)
    result = torch.empty_like(like, dtype=dtype)
    return result.normal_(generator=generator) if normal else result.uniform_(generator=generator)


_drawn.register_fake(lambda like, seed, rank, normal, dtype: torch.empty_like(like, dtype=dtype))


def _noise(x: Any, dtype: torch.dtype, *, normal: bool = False, generator: Any = None) -> Tensor:
    options = {} if generator is None else {"generator": generator}
    seed = torch.randint(1 << 62, (), device=generator.device if generator else "cpu", **options)
    old = x._layout
    layout = layout_of(old.mesh, old.shape, old.dense(()).strides, dtype, old.device, old.cuts)
    return wrap(layout.conformed(_drawn(x._block, seed, old.mesh.rank, normal, dtype)), layout)


def _drawing(*names: str) -> Callable[[Callable[..., Any]], None]:
    """Register function(given, noise), which returns the values, for these operations.

    The values go into the first argument, or into a new tensor like it.
    """

    def register(function: Callable[..., Any]) -> None:
        @rule(*named(*names))
        def planned(call: Call) -> Run:
            (whole, *_), in_place = (
                call.results,
                call.operation.overloadpacket.__name__.endswith("_"),
            )
            if (
                not call.args[0].cuts
                or whole.shape != call.args[0].shape
                or whole.device != call.args[0].device
            ):
                raise NoRuleError

            def run(*args: Any, **kwargs: Any) -> Any:
                given = (
                    {n: call[n] for n in call.names}
                    | dict(zip(call.names, args, strict=False))
                    | kwargs
                )
                x, generator = args[0], given.get("generator")
                values = function(
                    given,
                    lambda dtype=whole.dtype, **how: _noise(x, dtype, generator=generator, **how),
                )
                return x.copy_(values) if in_place else values.to(whole.dtype)

            return run

    return register


@_drawing("rand_like.default uniform_.default uniform.default")
def uniform(given: dict[str, Any], noise: Any) -> Tensor:
    low, high = given.get("from", 0), given.get("to", 1)
    return noise() if (low, high) == (0, 1) else noise() * (high - low) + low


@_drawing("randn_like.default normal_.default normal_functional.default")
def normal(given: dict[str, Any], noise: Any) -> Tensor:
    mean, deviation = given.get("mean", 0), given.get("std", 1)
    if deviation < 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {deviation}")
    return (
        noise(normal=True) if (mean, deviation) == (0, 1) else noise(normal=True) * deviation + mean
    )


@_drawing("bernoulli.default bernoulli.p bernoulli.Tensor bernoulli_.float bernoulli_.Tensor")
def bernoulli(given: dict[str, Any], noise: Any) -> Tensor:
    return noise(torch.float32) < given.get("p", given["self"])


@rule(aten.native_dropout.default)
def dropout(call: Call) -> Run:
    def run(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        if train is False:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        kept = _noise(x, torch.float32) >= p
        return x * kept * (1 / (1 - p) if p < 1 else 0), kept

    return run
