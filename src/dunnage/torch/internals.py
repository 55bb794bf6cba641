"""All private parts of PyTorch that the operations need. Importing this checks that they exist."""

import re
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import _decomp
from torch._dynamo import guards as _guards, source as _source
from torch._dynamo.comptime import comptime
from torch._dynamo.symbolic_convert import tls as _dynamo_thread
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._subclasses import fake_tensor, functional_tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves

from ..memory import torch_parts

_core = torch._C

# Unlike an autograd.Function, this is called separately for each level of torch.func transforms.
SingleLevelFunction: Any = _SingleLevelFunction
single_level: Any = enable_single_level_autograd_function

mode_count, dispatch_keys = _core._len_torch_dispatch_stack, _core._dispatch_keys
is_transforming, is_tracing = _core._are_functorch_transforms_active, torch_parts().tracer
saving_hooks = _core._autograd._top_saved_tensors_default_hooks
is_forward_mode_on, set_forward_mode = _core._is_fwd_grad_enabled, forward_ad._set_fwd_grad_enabled
check_value = torch._check_value

# For split tensors.
make_wrapper, no_torch_function = (
    torch.Tensor._make_wrapper_subclass,
    _core._disabled_torch_function_impl,
)
backward_pass, autograd_node = _core._current_graph_task_id, _core._current_autograd_node
after_backward = torch.autograd.Variable._execution_engine.queue_callback
# False within `autograd.grad`, or a backward pass that was given its inputs.
accumulates = torch.autograd._is_checkpoint_valid
has_kernel = _core._dispatch_has_kernel_for_dispatch_key
keep_aliases, without_modes = (
    _python_dispatch.return_and_correct_aliasing,
    _python_dispatch._disable_current_modes,
)
without_dispatch, storage_id = _core._DisableTorchDispatch, _core._storage_address
decompositions = _decomp.decomposition_table
CANNOT_FAKE = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)
FakeMode = fake_tensor.FakeTensorMode
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# The compiler traces on these, once Dynamo has captured a graph on fake tensors.
FunctionalTensor = functional_tensor.FunctionalTensor
# With this error from a trace, the compiler runs the function as it is, unless `fullgraph` is set.
CannotTrace: Any = fake_tensor.UnsupportedOperatorException


def sharing_version(x: Any, other: Any, kind: Any = None) -> Any:
    """An alias of `x` with the version counter of `other`. It is plain, unless of that `kind`."""
    views_on = _core._SetExcludeDispatchKeyGuard(_core.DispatchKey.ADInplaceOrView, False)
    with without_dispatch(), views_on:
        alias = other.detach()
        alias.data = x.detach()
        return alias if kind is None else torch.Tensor._make_subclass(kind, alias)


def under_functional(x: Any) -> Any:
    return torch._from_functional_tensor(x.elem)


class GraphInput(NamedTuple):
    """`name` is the compiler's expression for it."""

    name: str
    real: Any
    fake: Any


def _has_memory(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and _core._has_storage(x)


def graph_inputs() -> list[GraphInput]:
    """The caller's tensors in the graph that this thread is compiling."""
    return [
        GraphInput(each.source.name, each.example, each.fake_tensor)
        for each in _dynamo_thread.current_tx.output.graphargs
        if _has_memory(each.fake_tensor)
        and each.is_tensor
        and (
            _source.is_from_local_source(each.source) or _source.is_from_global_source(each.source)
        )
    ]


def captured_tensors(graph: Any) -> list[Any]:
    """The fake tensors of a graph that Dynamo has captured, and of its subgraphs."""
    parts = (each.graph for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
    values = [node.meta.get("example_value") for part in parts for node in part.nodes]
    return list(filter(_has_memory, tree_leaves(values)))


def graph_notes() -> dict[Any, Any]:
    """A place that lasts while this thread compiles one graph."""
    translator = getattr(_dynamo_thread, "current_tx", None)
    return vars(translator.output).setdefault("_dunnage_notes", {}) if translator else {}


def when_captured(function: Callable[[Any], None]) -> None:
    """Call it once with the graph that Dynamo is capturing, before that is compiled."""
    translator = getattr(_dynamo_thread, "current_tx", None)
    if translator and function not in translator.output.register_finalizer_fns:
        translator.output.add_graph_finalizer(function)


def add_guard(check: Callable[..., bool], inputs: list[GraphInput], reason: str) -> bool:
    """Return `check(*inputs)`, and have this graph compiled again whenever that changes."""
    value, names = check(*(each.real for each in inputs)), ", ".join(each.name for each in inputs)
    make = partial(_make_guard, check, f"check({names}) is {value}", reason)
    _guards.install_guard(_source.GlobalStateSource().make_guard(make))
    return value


def _make_guard(check: Any, code: str, reason: str, builder: Any, _: Any) -> None:
    scope = {**_guards._get_closure_vars(), "check": check}
    builder.add_python_lambda_leaf_guard_to_root([code], [reason], scope)


def may_break_graph() -> bool:
    translator = getattr(_dynamo_thread, "current_tx", None)
    return bool(translator and not (translator.one_graph or translator.error_on_graph_break))


def is_in_checkpoint() -> bool:
    """Whether Dynamo is capturing the function of an activation checkpoint."""
    translator = getattr(_dynamo_thread, "current_tx", None)
    outer = translator.output.current_tracer.source_fn_stack if translator else ()
    return any(target is torch.ops.higher_order.tag_activation_checkpoint for _, target in outer)


def is_recording() -> bool:
    """False in the compiler's first trace, which only finds what the graph writes and gives."""
    return _core._get_dispatch_mode(_core._TorchDispatchModeKey.PROXY) is not None


def is_being_traced(x: Any) -> bool:
    """Whether a compiler, or any other mode, must see what is done to this plain tensor."""
    return bool(mode_count()) or type(x) not in PLAIN_TYPES


_USUAL_KEYS = (
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "CPU",
)
UNUSUAL_KEYS = ~reduce(
    or_, (_core.DispatchKeySet(getattr(_core.DispatchKey, key)).raw_repr() for key in _USUAL_KEYS)
)
_BELOW, _AFTER_AUTOGRAD = _core._AutoDispatchBelowAutograd, _core._after_autograd_keyset


def has_dual_level() -> bool:
    return bool(forward_ad._current_level >= 0)


# Fail at import if this PyTorch lacks the attribute.
has_dual_level()


def below_autograd(operation: Any, keys: Any, *arguments: Any) -> Any:
    with _BELOW():
        return operation.redispatch(keys & _AFTER_AUTOGRAD, *arguments)


def break_graph_if_assigned(names: tuple[str, ...]) -> None:
    """Under torch.compile: end the graph here if it has assigned to any of these names."""
    comptime(_break_if_assigned)


def _break_if_assigned(context: Any) -> None:
    names = set(context.get_local("names").as_python_constant())
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    # An object that the graph itself made has no source, and no pair function can see it.
    changed = [each for each in effects.id_to_variable.values() if each.source is not None]
    for each in filter(effects.is_modified, changed):
        assigned = set(effects.store_attr_mutations.get(each, ()))
        if "cell_contents" in assigned:
            assigned = {getattr(each, "local_name", None) or getattr(each.source, "local_name", "")}
        elif not assigned:
            # A list or a dict is known by the last name in its access path.
            path = each.source.name
            assigned = set(re.findall(r"[A-Za-z_]\w*", path() if callable(path) else path)[-1:])
        if read := names & assigned:
            context.graph_break(f"a pair function reads {read.pop()!r}, which this graph changes")


_ATEN = torch.library.Library("aten", "IMPL")
_IS_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default._op_dk


def restrict_data_assignment(allowed: Callable[[Any, Any], bool]) -> None:
    """Have `x.data = values` raise unless `allowed(x, values)`. Only subclasses come this way."""

    def kernel(x: Any, values: Any) -> Any:
        own = _core.DispatchKey.CompositeImplicitAutograd
        return allowed(x, values) and _IS_COMPATIBLE(own, x, values)

    _ATEN.impl("_has_compatible_shallow_copy_type", kernel, "PythonTLSSnapshot")


def keep_in_order(operation: Any) -> None:
    """Stop the compiler from dropping, merging or reordering calls of the operation."""
    _register_effectful_op(operation, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(operation)
