"""The private parts of PyTorch that plain calls use. Each has a public or a slower stand-in.

`dunnage.torch` keeps those that its operations need in a file of its own.
"""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cache, reduce
from types import CodeType, SimpleNamespace
from typing import Any


def _private(path: str, stand_in: Any = None) -> Any:
    try:
        return reduce(getattr, path.split("."), sys.modules["torch"])
    except AttributeError:
        return stand_in


@cache
def torch_parts() -> Any:
    """What every call needs of PyTorch. Looking these up takes longer than using them."""
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad
    return SimpleNamespace(
        cuda=torch.cuda if _private("cuda._initialized") is not None else _ASSUME_ACTIVE,
        forward_mode=forward
        if _private("autograd.forward_ad._current_level") is not None
        else _ASSUME_ACTIVE,
        unpack_dual=forward.unpack_dual,
        tracer=_private("_C._get_tracing_state") or _private("jit.is_tracing", bool),
        modes=_private("_C._len_torch_dispatch_stack", lambda: 1),
        increment_version=torch.autograd.graph.increment_version,
        raw_stream=_private("_C._cuda_getCurrentRawStream"),
    )


# If PyTorch lacks these flags, assume that CUDA and forward mode are in use, and skip no check.
_ASSUME_ACTIVE = SimpleNamespace(_initialized=True, _current_level=0)


def is_making_a_graph() -> bool:
    """Whether make_fx is recording. Its module takes a second to import."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def outside_transforms() -> AbstractContextManager[object]:
    path = "_functorch.pyfunctorch.temporarily_clear_interpreter_stack"
    manager: AbstractContextManager[object] = _private(path, nullcontext)()
    return manager


def outside_modes() -> ExitStack:
    """Raises AttributeError if this PyTorch has no such switches."""
    core = sys.modules["torch"]._C
    switches = core._DisableTorchDispatch, core.DisableTorchFunction
    stack = ExitStack()
    for switch in switches:
        stack.enter_context(switch())
    return stack


def never_compile(code: CodeType) -> None:
    """After a graph break, torch.compile would try each frame that the call enters."""
    with suppress(AttributeError, TypeError, RuntimeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
