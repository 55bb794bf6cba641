"""Matrix products and attention."""

from typing import Any

import torch
from torch import Tensor

from ..calls import Call, Run, aten, named, rule
from ..cuts import NoRuleError
from ..layouts import TensorLayout
from .labels import broadcast, by_signature, labelled

for _name, _signature in {
    "mm": "ik,kj->ij",
    "bmm": "bik,bkj->bij",
    "mv": "ik,k->i",
    "dot": "k,k->",
}.items():
    rule(getattr(aten, _name).default)(by_signature(_signature))


@rule(aten.addmm.default, aten.baddbmm.default)
def product_and_sum(call: Call) -> Run:
    (_, bias), (first, a), (second, b) = call.tensors().items()
    batch, (whole,) = ["b"] * (a.ndim - 2), call.results
    inputs: dict[str, Any] = {first: [*batch, "i", None], second: [*batch, None, "j"]}
    cut_inside = any(c.dim == a.ndim - 1 for c in a.cuts) or any(
        c.dim == b.ndim - 2 for c in b.cuts
    )
    if not cut_inside and (a.cuts or b.cuts):
        result = [*batch, "i", "j"]
        return labelled(call, {"self": broadcast(bias, whole.shape, result), **inputs}, [result])

    def run(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        product = (a @ b) * alpha
        return product + bias * beta if beta else product

    return run


@rule(aten.embedding.default)
def embedding(call: Call) -> Run:
    if call["weight"].cuts:
        return lambda weight, index, *args: weight[index]
    points = list(range(call["indices"].ndim))
    return labelled(call, {"weight": [None, None], "indices": points}, [[*points, None]])


@rule(aten.embedding_dense_backward.default)
def embedding_backward(call: Call) -> Run:
    if call["scale_grad_by_freq"]:
        raise NoRuleError
    points = list(range(call["indices"].ndim))
    return labelled(call, {"grad_output": [*points, None], "indices": points}, [[None, None]])


_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


def _attention_labels(call: Call) -> dict[str, Any]:
    """Each rank has its own queries, and gets all keys and values of its batches and heads."""
    query, key = call["query"], call["key"]
    if call["dropout_p"] or not query.cuts or query.ndim != 4:
        raise NoRuleError
    # A causal mask or shared heads depend on global positions, so those dimensions stay whole.
    queries = [
        "batch" if query.shape[0] == key.shape[0] else None,
        "head" if query.shape[1] == key.shape[1] else None,
        None if call["is_causal"] else "query",
        None,
    ]
    keys = [*queries[:2], None, None]
    inputs: dict[str, Any] = {"query": queries, "key": keys, "value": keys}
    for name in ("attn_mask", "attn_bias"):
        if call.get(name) is not None:
            inputs[name] = broadcast(call[name], (*query.shape[:3], key.shape[2]), queries)
    return inputs


@rule(*named(*(f"_scaled_dot_product_{name}.default" for name in _KERNELS)))
def attention(call: Call) -> Run:
    """The other results are specific to each rank's block, so the backward pass recomputes them."""
    inputs, others = _attention_labels(call), call.results[1:]
    run = labelled(call, inputs, [inputs["query"], *[None] * len(others)])

    def blank(like: Any) -> Any:
        if not isinstance(like, TensorLayout):
            return like
        return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)

    return lambda *args, **kwargs: (run(*args, **kwargs)[0], *map(blank, others))


@rule(*named(*(f"_scaled_dot_product_{name}_backward.default" for name in _KERNELS)))
def attention_backward(call: Call) -> Run:
    inputs, operation = _attention_labels(call), call.operation
    forward = getattr(aten, operation.overloadpacket.__name__.removesuffix("_backward")).default
    wanted, made = (
        [each.name for each in own] for own in (forward._schema.arguments, forward._schema.returns)
    )
    if call.get("grad_input_mask", [False] * 4)[3]:
        raise NoRuleError
    inputs[call.names[0]] = inputs["out"] = inputs["query"]
    inputs |= {name: [None] * x.ndim for name, x in call.tensors().items() if name not in inputs}

    def local(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(call.names, args, strict=False)) | kwargs | {"compute_log_sumexp": True}
        again = dict(zip(made, forward(**{n: given[n] for n in wanted if n in given}), strict=True))
        again |= {
            "out": again["output"],
            "logsumexp": again.get("logsumexp", again.get("log_sumexp")),
        }
        again |= (
            {"philox_seed": again.get("rng_state"), "philox_offset": again.get("unused")}
            if "rng_state" in again
            else {}
        )
        return operation(
            **{name: again.get(name, given[name]) for name in call.names if name in given}
        )

    outputs = [inputs[name] for name in ("query", "key", "value")]
    return labelled(call, inputs, [*outputs, None][: len(call.results)], local)
