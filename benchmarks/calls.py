"""What a small call costs on the CPU, beside the library's own way to do the same."""

import itertools

import numpy as np
import torch
from timing import header, medians, processor, row

import dunnage as dn

rng = np.random.default_rng(0)


def report(name, ours, peer, theirs):
    times = medians({"ours": ours, "theirs": theirs})
    row(name, times["ours"], peer, times["theirs"], times["theirs"] / times["ours"])


def halos():
    halo, owned = dn.Halo.grid((16, 16), 1, periodic=True), rng.random((16, 16))
    image = torch.from_numpy(owned)[None]

    def pad_tensor():
        return torch.nn.functional.pad(image, (1, 1, 1, 1), "circular")

    # More arrays than any cache by address would hold, made beforehand.
    arrays = [np.pad(owned, 1) for _ in range(5000)]
    tensors = [torch.tensor(array) for array in arrays]
    for field in (tensors[0], tensors[1], arrays[0], arrays[1]):
        halo.exchange(field)
        assert np.array_equal(field, np.pad(owned, 1, "wrap"))
    new_tensor, new_array = (itertools.cycle(each).__next__ for each in (tensors, arrays))
    name = "periodic halo of an 18 x 18 tensor"
    report(name, lambda tensor=tensors[0]: halo.exchange(tensor), "F.pad", pad_tensor)
    report(
        "the same, a new tensor each time", lambda: halo.exchange(new_tensor()), "F.pad", pad_tensor
    )
    report(
        "the same, a new NumPy array each time",
        lambda: halo.exchange(new_array()),
        "np.pad",
        lambda: np.pad(owned, 1, "wrap"),
    )


def packs():
    view, out = rng.random((16, 8))[:, :2], np.empty((16, 2))
    tensor, target = torch.from_numpy(view), torch.from_numpy(out)
    assert dn.pack(view).tobytes() == dn.pack(tensor).tobytes() == view.tobytes()
    report(
        "dn.pack of 256 bytes",
        lambda: dn.pack(view),
        "np.ascontiguousarray",
        lambda: np.ascontiguousarray(view),
    )
    report("dn.copy of them", lambda: dn.copy(out, view), "np.copyto", lambda: np.copyto(out, view))
    report(
        "dn.copy between tensors",
        lambda: dn.copy(target, tensor),
        "copy_",
        lambda: target.copy_(tensor),
    )


if __name__ == "__main__":
    print(f"{processor()}; NumPy {np.__version__}; PyTorch {torch.__version__}")
    header("call", "microseconds", "peer", "its microseconds", "times the peer's speed")
    halos()
    packs()
