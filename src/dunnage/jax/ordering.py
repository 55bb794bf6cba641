"""Making plain calls wait for those that JAX has dispatched, also after a failure and at exit."""

import atexit
import threading
import weakref
from contextlib import suppress

import jax

from ..comm import dispatched_calls, failure_status
from ..routes import Operator
from .custom_calls import on_failure, unordered_platforms
from .internals import before_dispatch, catch_up, has_dispatched_calls

_used: weakref.WeakSet[Operator] = weakref.WeakSet()
_failures = 0
_thread = threading.local()


def note_use(operator: Operator) -> None:
    runner = operator.runner
    if runner.group.wire is not None and not runner.group.wire.threaded:
        raise ValueError("JAX calls from threads of its own, so MPI needs MPI_THREAD_MULTIPLE")
    runner.catch_up = catch_up
    _used.add(operator)


def _drop_failed_token() -> None:
    if getattr(_thread, "failures", 0) != _failures:
        _thread.failures = _failures
        catch_up()


def _abandon_all(cause: str) -> None:
    for operator in list(_used):
        operator.runner.group.abandon(RuntimeError(cause))


def _failed(cause: str) -> None:
    """XLA skips the calls queued after a failed one, and their number differs between ranks."""
    global _failures
    _failures += 1
    _abandon_all(f"a call in one of JAX's compiled functions failed with {cause}")


before_dispatch.append(_drop_failed_token)
dispatched_calls.append(has_dispatched_calls)
on_failure.append(_failed)


@atexit.register
def _finish() -> None:
    """XLA's threads must have left our callbacks before the interpreter shuts down."""
    # If the program is ending with an error, the peers may never make the matching calls.
    if failure_status():
        _abandon_all("the program is ending with an error")
    if _used:
        catch_up()
    # A device runs its work in order, so this waits for the calls that have no token.
    for device in [d for name in unordered_platforms for d in jax.local_devices(backend=name)]:
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda n: n + 1)(jax.device_put(0, device)).block_until_ready()
