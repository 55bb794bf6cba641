"""The effect that keeps all calls in order, and its token between dispatches."""

import atexit
import sys
import weakref
from contextlib import suppress
from typing import Any

import jax
from jax._src import dispatch, effects
from jax._src.lax.control_flow import loops

from ..routes import Operator
from .custom_calls import on_failure, unordered_platforms


class Communication(effects.Effect):
    """One for all objects, since a call on one may wait for a peer that is in a call on another."""

    def __str__(self) -> str:
        return "Dunnage"


EFFECT = Communication()
for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(Communication)

_used: weakref.WeakSet[Operator] = weakref.WeakSet()
_failures = 0
_jaxs_hoisting = loops._scan_known_hoisting
_tokens = dispatch.runtime_tokens
_jaxs_token = type(_tokens).get_token_input


def note_use(operator: Operator) -> None:
    runner = operator.runner
    if runner.group.wire is not None and not runner.group.wire.threaded:
        raise ValueError("JAX calls from threads of its own, so MPI needs MPI_THREAD_MULTIPLE")
    runner.catch_up = catch_up
    _used.add(operator)


def catch_up() -> None:
    """Wait for the calls that this thread has dispatched. Their errors are in their results."""
    if (token := _tokens.current_tokens.get(EFFECT)) is None:
        return
    try:
        token.block_until_ready()
    except jax.errors.JaxRuntimeError:
        # These would raise it again at every barrier.
        for device, last in list(_tokens.output_runtime_tokens.items()):
            with suppress(jax.errors.JaxRuntimeError):
                del _tokens.output_runtime_tokens[device]
                last.block_until_ready()
    del _tokens.current_tokens[EFFECT]


def _token(tokens: Any, effect: object, devices: list[Any]) -> Any:
    """JAX's own way waits for the last dispatch, and after one has failed it fails all others."""
    if effect is EFFECT:
        if getattr(tokens, "dunnage_failures", 0) != _failures:
            tokens.dunnage_failures = _failures
            catch_up()
        token = tokens.current_tokens.get(EFFECT)
        if token is not None and token._buf.devices() == set(devices):
            return token
    return _jaxs_token(tokens, effect, devices)


def _hoisted(body: Any, constants: Any, residuals: int, *more: Any) -> Any:
    """As it differentiates a loop, JAX would move a call on a constant out of it."""
    if EFFECT in body.effects:
        return body, constants, [False] * residuals, []
    return _jaxs_hoisting(body, constants, residuals, *more)


def _break_all(cause: str) -> None:
    for operator in list(_used):
        operator.runner.group.abandon(RuntimeError(cause))


def _failed(cause: str) -> None:
    """XLA now skips the calls behind this one, and how many those are differs between ranks."""
    global _failures
    _failures += 1
    _break_all(f"a call in one of JAX's compiled functions failed with {cause}")


type(_tokens).get_token_input, loops._scan_known_hoisting = _token, _hoisted
on_failure.append(_failed)


@atexit.register
def _finish() -> None:
    """XLA's threads must have left Python before that shuts down."""
    # After an error that ends the program, the peers may never come.
    if hasattr(sys, "last_value"):
        _break_all("the program is ending with an error")
    catch_up()
    # A device runs its work in order, so this waits for the calls that have no token.
    for device in [d for name in unordered_platforms for d in jax.local_devices(backend=name)]:
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda n: n + 1)(jax.device_put(0, device)).block_until_ready()
