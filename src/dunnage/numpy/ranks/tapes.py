"""The tape of arrays that are split over several parts."""

from array import array
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from numpy.typing import NDArray

from ...layout import Distribution
from ...memory import Buffer
from ...profiling import listeners, timed, users_line
from ..forms import Form, Ints, address_of, form_of
from ..fusion import Statement, plan_for
from ..recording import calls
from ..recording.arrays import ndarray, placed
from ..recording.jobs import Job, states_of
from ..recording.settings import settings
from ..recording.storage import Storage
from ..recording.tapes import REPLICATED_BYTES, Tape
from ..splitting import (
    EVERY_PART,
    BlockPlacement,
    Drifts,
    Parts,
    Setting,
    SplitPlan,
    margins,
    placement_of,
    spread,
    usual_placement,
    whole,
)
from .blocks import element_of
from .leading import Leader, RemoteHandle
from .workers import Worker

_PLANNING, _UNTIMED = ("(planning)", 0, ""), nullcontext()


class SplitTape(Tape):
    """Here a storage's `memory` is a RemoteHandle. Split tapes share their leader's lock."""

    def __init__(self, leader: Leader, parts: Parts) -> None:
        described = leader.ask(Worker.describe, parts)
        self.devices = {part: name for part, (name, _) in described.items()}
        # Ranks may share a node's memory, so an array larger than this is allocated at once.
        self._room: int = min(room for _, room in described.values())
        super().__init__(parts.devices, None, split=True)
        self.leader, self.parts, self.lock = leader, parts, leader.lock
        self._drifts = Drifts()
        # The most recent routes for index arrays that are not on this tape.
        self.routes: dict[Any, Any] = {}

    def room(self) -> int:
        return self._room

    def usual(self, form: Form) -> BlockPlacement:
        return usual_placement(form, self.parts, settings.split_bytes)

    def usual_distribution(self, shape: Ints) -> Distribution:
        return spread(shape, self.parts)

    def _run_some(self, most: int) -> list[Storage]:
        with self.leader.turn():
            statements, storages = tuple(self.statements), self.storages
            states, cut = self._drifts.steadied(statements, states_of(storages, floating=False))
            try:
                plan, handles = self._run(
                    statements, self.constants, storages, states, most, cut=cut
                )
            except BaseException as error:
                known = isinstance(error, Exception)
                cause = error if known else RuntimeError("the program was interrupted")
                self._give_up({statement[1] for statement in statements}, cause)  # type: ignore[arg-type]
                for storage in storages:
                    storage.slot, storage.written, storage.fixed = -1, False, False
                self.statements, self.constants, self.storages = [], [], []
                raise
            self.job = Job(self, plan, storages, lambda: None, handles)
            self.job.finish()
            self.leader.keep_pace()
        return []

    def _run(
        self,
        statements: tuple[Statement, ...],
        constants: Sequence[bytes],
        storages: Sequence[Storage],
        states: tuple[Any, ...],
        most: int,
        wanted: BlockPlacement | None = None,
        cut: int | None = None,
    ) -> tuple[SplitPlan, list[RemoteHandle]]:
        """Plan and run the statements. Returns the plan, and the handles that its `moved` indexes.

        If the first storage is new, it gets the `wanted` placement.
        """
        leader, memories = self.leader, list[Any](storage.memory for storage in storages)
        roots = [(s.form, m and m.placement) for s, m in zip(storages, memories, strict=True)]
        if wanted is not None:
            roots[0] = (storages[0].form, wanted)
        for storage in storages:
            if storage.failure is not None:
                storage.check()
        generation = margins.generation, leader.epoch
        setting = Setting(self.parts, settings.split_bytes, tuple(roots), generation, not constants)
        with timed(_PLANNING, inner=True) if listeners else _UNTIMED:
            plan = plan_for(statements, states, most, SplitPlan, setting, cut)
            if plan.handle is None:
                leader.tell("load", (handle := RemoteHandle()).number, plan.outline)
                plan.handle = handle
        handles: list[Any] = [memories[n] or RemoteHandle() for n, _ in plan.moved]
        for handle, placement in zip(handles, plan.results, strict=True):
            handle.placement = placement
        for n in plan.written_bases:
            leader.written.add(storages[n])
            if memories[n] is not None:
                memories[n].changed()
        named = (plan.handle, *[memories[n] for n in plan.given], *handles)
        numbers = array("q", [each.number for each in named]).tobytes()
        lines = self.lines if constants else {0: users_line("copy")} if listeners else {}
        leader.worker.lines = lines if listeners else None
        leader.tell("run", numbers, b"".join(constants[: plan.count]))
        return plan, handles

    def settle(self, storage: Storage, *, writing: bool = True) -> None:
        with self.lock:
            if storage.slot >= 0 and (writing or storage.written or storage.memory is None):
                self.flush()
            storage.check()
            if storage.memory is None:
                self.allocate(storage, self.usual(storage.form))

    def allocate(self, storage: Storage, placement: BlockPlacement) -> None:
        handle = RemoteHandle(placement)
        self.leader.ask(Worker.allocate, handle.number, placement, self.parts)
        storage.memory = handle  # type: ignore[assignment]

    def wait(self) -> None:
        with self.lock:
            self.flush()
            if not self.leader.closed:
                self.leader.ask(Worker.wait, self.parts)

    def copy(
        self, target: ndarray, source: ndarray, wanted: BlockPlacement | None = None
    ) -> ndarray:
        """Copy at once, without fusing. A new target gets the `wanted` placement."""
        storages, call = (
            [target._storage, source._storage],
            calls.assignment(target._form, source._form),
        )
        with self.lock:
            self.settle(storages[1], writing=False)
            with self.leader.turn():
                states = tuple(
                    (each.nbytes, each.nbytes * bool(each.memory), array._offset, True)
                    for each, array in zip(storages, (target, source), strict=True)
                )
                plan, handles = self._run(((call, 0, 0, 1, 0),), (), storages, states, 1, wanted)
                for n, at in plan.moved:
                    storages[n].memory = handles[at]  # type: ignore[assignment]
                self.leader.keep_pace()
        return target

    def _plain(self, plain: NDArray[Any]) -> ndarray:
        """Wrap a dense NumPy array as a split array whose only block is on the `script` part."""
        form = form_of(plain.shape, plain.strides, plain.dtype, True)
        handle = RemoteHandle(placement_of(form, whole(form.shape, self.parts.script)))
        memory = Buffer(address_of(plain), plain.nbytes, plain)
        self.leader.worker.objects[handle.number] = {self.parts.script: memory}
        return placed(Storage(self, form, handle), form)  # type: ignore[arg-type]

    def upload(self, plain: NDArray[Any], *, as_operand: bool) -> ndarray:
        """`plain` must be dense. `as_operand` promises that the result is never written."""
        form = form_of(plain.shape, plain.strides, plain.dtype, True)
        result = placed(Storage(self, form), form)
        if as_operand and 0 < plain.nbytes <= REPLICATED_BYTES:
            handle = RemoteHandle(placement_of(form, whole(form.shape, EVERY_PART)))
            with self.lock, self.leader.turn():
                self.leader.written.add(result._storage)
                self.leader.tell("replicate", handle.number, plain.ravel("K").tobytes(), self.parts)
                result._storage.memory = handle  # type: ignore[assignment]
        elif plain.size:
            self.write(result, plain)
        return result

    def write(self, target: ndarray, plain: NDArray[Any]) -> None:
        """`plain` is dense."""
        storage, source = target._storage, self._plain(plain)
        try:
            with self.lock:
                if storage.slot >= 0:
                    self.flush()
                self.copy(target, source, None if storage.memory else self.usual(storage.form))
        finally:
            self._forget(source)

    def download(self, source: ndarray, plain: NDArray[Any]) -> None:
        """`plain` is dense."""
        target = self._plain(plain)
        try:
            self.copy(target, source)
        finally:
            self._forget(target)

    def _forget(self, array: ndarray) -> None:
        """Release the NumPy array now, without waiting for the next command."""
        if (handle := array._storage.memory) is not None:
            self.leader.worker.objects.pop(handle.number, None)  # type: ignore[attr-defined]

    def element(self, array: ndarray) -> Any:
        return element_of(array)
