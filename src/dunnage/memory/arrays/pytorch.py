"""PyTorch tensors, with the care that autograd and movable storage need."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple, Self

from ..devices.current_streams import torch_stream
from ..devices.gpu import Gpu
from ..devices.registry import open_gpu
from .autograd import bases_of, begin_tensor_write, check_tensor_write, refuse_tracing
from .dtypes import named_dtype
from .structs import torch_words
from .views import Dtype, Library, View


class TorchLibrary(Library):
    def __init__(self, views: list[View]) -> None:
        super().__init__(views)
        self._take([view.array for view in views], {view.gpu for view in views})

    @classmethod
    def of_tensors(cls, tensors: list[Any], gpus: set[Gpu | None]) -> Self:
        """The rules for one call, without views. `from_torch` must have accepted such tensors."""
        refuse_tracing()
        self = object.__new__(cls)
        self._take(tensors, gpus)
        return self

    def _take(self, tensors: list[Any], gpus: set[Gpu | None]) -> None:
        self._torch, self._tensors, self._gpus = sys.modules["torch"], tensors, gpus
        self._bases = bases_of(tensors)

    def streams(self) -> Iterable[tuple[Gpu, int]]:
        for gpu in self._gpus:
            if gpu is not None:
                yield gpu, torch_stream(gpu.ordinal)
            elif self._torch.cuda.is_initialized() and any(t.is_pinned() for t in self._bases):
                # A non-blocking copy may still be using a pinned tensor.
                gpu = open_gpu(self._torch.cuda.current_device())
                yield gpu, torch_stream(gpu.ordinal)

    def moved(self) -> bool:
        refuse_tracing()
        return any(_state(view.array, view.keep.storage) != view.keep for view in self.views)

    def left_memory(self) -> bool:
        return any(
            _state(view.array, view.keep.storage)[:3] != view.keep[:3] for view in self.views
        )

    def watch(self) -> tuple[list[int], Callable[[], object] | None]:
        words = [torch_words(view.array, view.keep.storage) for view in self.views]
        if None in words:
            return [], self.moved
        return [word for own in words for word in own or ()], refuse_tracing

    def lend(self) -> None:
        torch = self._torch
        for view in self.views:
            # As after the tensor's own numpy(), PyTorch then refuses to resize the storage.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(view.keep.storage).numpy()
            view.readonly = view.array.requires_grad

    def _check_write(self) -> None:
        check_tensor_write(self._tensors, self._bases)

    def _begin_write(self) -> None:
        begin_tensor_write(self._tensors, self._bases)


class _State(NamedTuple):
    """All that can change in place about a tensor."""

    storage: Any
    nbytes: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: object


def _state(tensor: Any, storage: Any) -> _State:
    return _State(
        storage, storage.nbytes(), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    )


@cache
def _dtype(torch_dtype: object) -> Dtype:
    try:
        return named_dtype(str(torch_dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of {torch_dtype} are not supported") from None


def from_torch(tensor: Any) -> View:
    torch = sys.modules["torch"]
    refuse_tracing()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("sparse, nested and quantized tensors are not strided arrays")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "this tensor has its conjugate or negative bit set, so its memory does not hold its "
            "values; call resolve_conj() and resolve_neg() on it"
        )
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        raise TypeError(f"a tensor on {tensor.device} is neither on the host nor an NVIDIA GPU")
    dtype = _dtype(tensor.dtype)
    try:
        state = _state(tensor, tensor.untyped_storage())
        start = state.storage.data_ptr()
    except (RuntimeError, NotImplementedError) as error:
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own") from error
    size = dtype.itemsize
    shape, strides = tuple(state.shape), tuple([stride * size for stride in state.strides])
    gpu = open_gpu(tensor.get_device()) if tensor.is_cuda else None
    view = View(tensor, state.address, shape, strides, dtype, False, gpu, TorchLibrary, state)
    if 0 not in shape and (not start or view.bounds()[1] > start + state.nbytes):
        raise ValueError(
            f"this tensor of shape {shape} reaches outside its storage of {state.nbytes:,} "
            "bytes; was the storage resized or freed?"
        )
    return view
