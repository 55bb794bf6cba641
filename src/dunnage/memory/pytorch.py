"""PyTorch tensors, with the care that autograd and movable storage need."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from .devices import open_gpu
from .dtypes import named_dtype
from .gpu import LEGACY_STREAM, Gpu
from .views import Dtype, Library, View


class TorchLibrary(Library):
    def __init__(self, views: list[View]) -> None:
        super().__init__(views)
        self._torch = sys.modules["torch"]
        self._tensors = [view.array for view in views]
        self._addresses = [view.keep[1] for view in views]
        # Views of one tensor share their storage, and their version counter.
        self._storages = list({id(view.keep[0]): view.keep[0] for view in views}.values())
        self._sizes = [storage.nbytes() for storage in self._storages]
        bases = (t if t._base is None else t._base for t in self._tensors)
        self._bases = list({id(base): base for base in bases}.values())
        self._versioned = [base for base in self._bases if not base.is_inference()]
        self._data_ptr, self._nbytes = (
            self._torch.Tensor.data_ptr,
            self._torch.UntypedStorage.nbytes,
        )
        # Asking each of a halo's many slices for its shape too would take longer than the move.
        self._wholes = [(t, t.shape, t.stride()) for t in self._tensors if t._base is None]
        self._gpus = {view.gpu for view in views}

    def streams(self) -> Iterable[tuple[Gpu, int]]:
        for gpu in self._gpus:
            if gpu is not None:
                yield gpu, current_stream(gpu)
            elif self._torch.cuda.is_initialized() and any(t.is_pinned() for t in self._bases):
                # A non-blocking copy may still be using a pinned tensor.
                gpu = open_gpu(self._torch.cuda.current_device())
                yield gpu, current_stream(gpu)

    def moved(self) -> bool:
        for tensor, shape, strides in self._wholes:
            if tensor.shape != shape or tensor.stride() != strides:
                return True
        return (
            list(map(self._data_ptr, self._tensors)) != self._addresses
            or list(map(self._nbytes, self._storages)) != self._sizes
        )

    def changed(self, array: Any) -> bool:
        view = self.views[0]
        if array is not view.array or array.shape != view.shape or not array.is_contiguous():
            return True
        return bool(array.data_ptr() != view.address or view.keep[0].nbytes() != self._sizes[0])

    def lend(self) -> None:
        for view in self.views:
            # As after the tensor's own numpy(), PyTorch then refuses to resize the storage.
            self._torch.empty(0, dtype=self._torch.uint8).set_(view.keep[0]).numpy()
            view.readonly = view.array.requires_grad

    def check_writable(self) -> None:
        for base in self._bases:
            if base.requires_grad and base.is_leaf:
                raise ValueError(
                    "cannot write into a leaf tensor that requires grad, or a view of one; "
                    "pass tensor.detach() if autograd should not see the change"
                )

    def note_written(self) -> None:
        if self._versioned:
            self._torch.autograd.graph.increment_version(self._versioned)


def current_stream(gpu: Gpu) -> int:
    torch = sys.modules["torch"]
    # The public call builds a Stream object, which takes longer than a launch.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle = raw(gpu.ordinal) if raw else torch.cuda.current_stream(gpu.ordinal).cuda_stream
    return int(handle) or LEGACY_STREAM


@cache
def _dtype(torch_dtype: object) -> Dtype:
    try:
        return named_dtype(str(torch_dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"tensors of {torch_dtype} are not supported") from None


def from_torch(tensor: Any) -> View:
    torch = sys.modules["torch"]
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
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start = storage.data_ptr()
    except (RuntimeError, NotImplementedError) as error:
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own") from error
    size = dtype.itemsize
    shape, strides = tuple(tensor.shape), tuple([stride * size for stride in tensor.stride()])
    gpu = open_gpu(tensor.get_device()) if tensor.is_cuda else None
    view = View(
        tensor, address, shape, strides, dtype, False, gpu, TorchLibrary, (storage, address)
    )
    if 0 not in shape and (not start or view.bounds()[1] > start + storage.nbytes()):
        raise ValueError(
            f"this tensor of shape {shape} reaches outside its storage of {storage.nbytes():,} "
            "bytes; was the storage resized or freed?"
        )
    return view
