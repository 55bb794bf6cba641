"""Plain tensors' gradients. They are summed in buckets, while the backward pass goes on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...routes import Operator
from ..internals import (
    accumulates,
    after_backward,
    autograd_node,
    backward_pass,
    is_being_traced,
    make_wrapper,
    no_torch_function,
)
from .exchanges import NO_SETTINGS, on_exchange, run_operator
from .meshes import BlockTransfer, RankMesh
from .sums import summed

BUCKET_BYTES = 16 << 20
aten = torch.ops.aten


@cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "dunnage-gradients")


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class _Bucket:
    """Terms of one type and device, each of which is to be overwritten with its sum."""

    def __init__(self, owner: Gradients) -> None:
        self._owner, self.nbytes = owner, 0
        self.terms: dict[int, Tensor] = {}
        self._wait: Callable[[], object] | None = None

    def start(self, *, aside: bool) -> None:
        owner, terms, self.terms = self._owner, list(self.terms.values()), {}
        owner.open = {key: each for key, each in owner.open.items() if each is not self}
        self._wait = tuple
        if not terms:
            return
        operator, device = owner.operator(), terms[0].device
        before, wire = owner.last, owner.mesh.group.wire
        if aside and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            (side := _side_stream(device)).wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                _add_up(operator, owner.mesh.size, terms)
            self._wait = lambda: terms and torch.cuda.current_stream(device).wait_stream(side)
        elif aside and device.type == "cpu" and wire is not None and wire.threaded:
            self._wait = _thread().submit(_add_up, operator, owner.mesh.size, terms).result
        else:
            if before is not None:
                before.finish()
            _add_up(operator, owner.mesh.size, terms)
        owner.last = self
        owner.started.append(self)

    def finish(self) -> None:
        if self._wait is None:
            self.start(aside=False)
        assert self._wait is not None
        self._wait()
        self._wait = tuple


@torch.no_grad()
def _add_up(operator: Operator, ranks: int, terms: list[Tensor]) -> None:
    """Each rank sums one share, and all get its result."""
    counts = [term.numel() for term in terms]
    flats = [term.as_strided((count,), (1,)) for term, count in zip(terms, counts, strict=True)]
    spare = -sum(counts) % ranks
    whole = torch.cat([*flats, flats[0].new_zeros(spare)]).view(ranks, -1)
    share = whole.new_empty((1, whole.shape[1]))
    run_operator(operator, whole, share, 0, NO_SETTINGS, True)
    run_operator(operator, share, whole, 0, NO_SETTINGS, False)
    torch._foreach_copy_(flats, whole.view(-1).split([*counts, spare])[:-1])


class Gradients:
    """A mesh's sums in one backward pass."""

    def __init__(self, mesh: RankMesh) -> None:
        self.mesh, self.number = mesh, backward_pass()
        self.open: dict[Any, _Bucket] = {}
        self.started: list[_Bucket] = []
        self.last: _Bucket | None = None
        # The parameters that have had a sum, which is the same on all ranks.
        self.parameters: dict[Tensor, None] = {}
        # Queued twice over, to run after the callbacks that DistributedDataParallel queues later.
        after_backward(lambda: after_backward(self._end))

    def operator(self) -> Operator:
        """The gradients have their own operator, since it runs concurrently with the others."""
        mesh = self.mesh
        if Operator not in mesh.kept:
            rows = (
                [(0, [(n, n + 1) for n in range(mesh.size)])],
                [(0, [(0, mesh.size)] * mesh.size)],
            )
            mesh.kept[Operator] = mesh.new_operator(BlockTransfer([mesh.size], *rows, ""))
        return mesh.kept[Operator]  # type: ignore[no-any-return]

    def enlist(self, term: Tensor) -> _Bucket:
        """Add a dense term to the open bucket of its type and device, and return that bucket."""
        key = (term.dtype, term.device)
        if key in self.open and self.open[key].nbytes >= BUCKET_BYTES:
            self.open[key].start(aside=True)
        bucket = self.open.get(key) or self.open.setdefault(key, _Bucket(self))
        bucket.terms[id(term)] = term
        bucket.nbytes += term.nbytes
        return bucket

    def _finish(self) -> None:
        for bucket in (*self.started, *self.open.values()):
            bucket.finish()
        self.started, self.last = [], None

    def _end(self) -> None:
        self._finish()
        accumulated: dict[Tensor, None] = _passes.get((None, self.number), {})
        for parameter in {**accumulated, **self.parameters}:
            if type(parameter.grad) is Unsummed:
                parameter.grad = parameter.grad.value()
        # Each rank computed these alone, perhaps with nondeterministic kernels. All take rank 0's.
        own = [p.grad for p in accumulated if p not in self.parameters and p.grad is not None]
        dense = [
            (each, each.detach().contiguous())
            for each in own
            if type(each) is Tensor and not each.is_sparse
        ]
        for _, term in dense:
            self.enlist(term.zero_() if self.mesh.rank else term)
        self._finish()
        for gradient, term in dense:
            if not gradient.is_contiguous():
                gradient.detach().copy_(term)


class _Accumulated(dict[Tensor, None]):
    """The parameters of `replicate` that a backward pass has reached."""


# Keyed by mesh and backward pass. Only the pass's callbacks keep the values alive, so those of a
# failed pass are freed.
_passes: WeakValueDictionary[Any, Any] = WeakValueDictionary()


def note_accumulated(parameter: Tensor) -> None:
    if (reached := _passes.get(key := (None, backward_pass()))) is None:
        reached = _passes[key] = _Accumulated()
        # This callback only keeps `reached` alive until the pass ends.
        after_backward(reached.__len__)
    reached[parameter] = None


def is_replicated(x: Tensor) -> bool:
    return note_accumulated in _hooks(x)


def _gradients(mesh: RankMesh) -> Gradients | None:
    if (number := backward_pass()) < 0 or mesh.size == 1 or not accumulates():
        return None
    key = mesh, number
    found: Gradients = _passes.get(key) or _passes.setdefault(key, Gradients(mesh))
    return found


on_exchange.append(_gradients)


def total_of(mesh: RankMesh, term: Tensor) -> Tensor:
    """The sum of the ranks' dense terms. In a backward pass, it may wait until it is read."""
    plain = (
        torch.is_grad_enabled()
        or is_being_traced(term)
        or not (term.is_floating_point() or term.is_complex())
    )
    gradients = None if plain else _gradients(mesh)
    return summed(mesh, term) if gradients is None else _unsummed(term, _Term(gradients, term))


class _Term:
    def __init__(self, gradients: Gradients, values: Tensor) -> None:
        self.gradients, self.values, self.bucket = gradients, values, gradients.enlist(values)
        # Targets and sources of the copies to make again from the sum. None once that is done.
        self.copies: list[tuple[Tensor, Tensor]] | None = []
        # The term that is summed in place of this one, and the one that this one replaces.
        self._wider: _Term | None = None
        self._narrower: Callable[[], _Term | None] = lambda: None

    def widened(self, view: Tensor, options: dict[str, Any]) -> Tensor | None:
        """Have a cast of the whole term summed in its place, unless its sum has begun."""
        values = self.values
        whole = view.numel() == values.numel() and view.data_ptr() == values.data_ptr()
        if not (whole and all(view.stride())) or self.bucket.terms.pop(id(values), None) is None:
            return None
        self.bucket.nbytes -= values.nbytes
        self._wider = _Term(self.gradients, cast := aten._to_copy(view, **options))
        self._wider._narrower, self.copies = ref(self), [(view, cast), *(self.copies or ())]
        return _unsummed(cast, self._wider)

    def finish(self) -> None:
        if self._wider is not None:
            self._wider.finish()
        else:
            self.bucket.finish()
            self._make_copies()

    def _make_copies(self) -> None:
        copies, self.copies = self.copies, None
        for target, source in copies or ():
            target.copy_(source)
        if narrower := self._narrower():
            narrower._make_copies()


class Unsummed(Tensor):
    """A gradient whose sum may still be on its way. Whatever reads it waits for that."""

    _view: Tensor
    _term: _Term
    # Whether it is new memory, for autograd to copy the gradient to.
    _blank = False
    __torch_function__ = no_torch_function

    def value(self) -> Tensor:
        self._term.finish()
        return self._view

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs, node = args[0] if args else None, kwargs or {}, autograd_node()
        parameter = (
            getattr(node, "variable", None)
            if node and node.name().endswith("AccumulateGrad")
            else None
        )
        if type(first) is Unsummed:
            term = first._term
            if parameter is not None:
                term.gradients.parameters[parameter] = None
                # A hook may read the gradient on some ranks only. Sum it now on all of them, so
                # that their buckets stay the same.
                if any(hook is not note_accumulated for hook in _hooks(parameter)):
                    term.finish()
            if operation.is_view:
                result = operation(first._view, *args[1:], **kwargs)
                if isinstance(result, Tensor):
                    return _unsummed(result, term)
                return [_unsummed(view, term) for view in result]
            if (copy := _lazy_copy(operation, first, args[1:], kwargs)) is not None:
                return copy
        elif parameter is not None and operation in (aten.add_.Tensor, aten.copy_.default):
            args[1]._term.gradients.parameters[parameter] = None
        args, kwargs = tree_map_only(Unsummed, Unsummed.value, (args, kwargs))
        result = operation(*args, **kwargs)
        return first if type(first) is Unsummed and result is first._view else result

    def __repr__(self) -> str:
        return repr(self.value())

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, **options: Any) -> Any:
        return self.value().numpy(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.value().clone()

    @property
    def data(self) -> Tensor:
        return self.value().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self._term.finish()
        self._view = values.value() if type(values) is Unsummed else values.detach()
        Tensor.data.__set__(self, _unsummed(self._view, self._term))


def _hooks(parameter: Tensor) -> list[Any]:
    return [*(parameter._post_accumulate_grad_hooks or {}).values()]


def _lazy_copy(operation: Any, x: Unsummed, rest: Any, options: dict[str, Any]) -> Tensor | None:
    """The result of an operation that only copies, without a wait for the sum. Or else None.

    Autograd copies a gradient if anything else refers to it, which may be so on one rank alone. So
    a copy must leave the buckets as they are.
    """
    if (copies := (term := x._term).copies) is None:
        return None
    if operation is aten.new_empty_strided.default:
        (blank := _unsummed(operation(x._view, *rest, **options), term))._blank = True
        return blank
    if operation is aten.copy_.default and x._blank and getattr(rest[0], "_term", None) is term:
        copies.append((x._view.copy_(rest[0]._view), rest[0]._view))
        return x
    if operation is aten.clone.default:
        copies.append((copy := operation(x._view, **options), x._view))
        return _unsummed(copy, term)
    # Autocast's gradients are summed in the parameter's type.
    wider = operation is aten._to_copy.default and _widens(x, options)
    return term.widened(x._view, options) if wider else None


def _widens(x: Tensor, options: dict[str, Any]) -> bool:
    dtype = options.get("dtype") or x.dtype
    same_place = torch.device(options.get("device") or x.device) == x.device
    return bool(
        same_place
        and dtype.is_floating_point
        and x.is_floating_point()
        and dtype.itemsize > x.itemsize
    )


def _unsummed(view: Tensor, term: _Term) -> Unsummed:
    x = make_wrapper(
        Unsummed, view.shape, view.stride(), None, None, view.dtype, torch.strided, view.device
    )
    x._view, x._term = view, term
    return x  # type: ignore[no-any-return]
