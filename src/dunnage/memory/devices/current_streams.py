"""The streams that CuPy and PyTorch have made current on this thread."""

import sys

from ..torch_internals import torch_parts

# CUDA's handle for its legacy default stream, which is also spelled 0.
LEGACY_STREAM = 1


def cupy_stream(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr) or LEGACY_STREAM


def torch_stream(ordinal: int) -> int:
    torch = sys.modules["torch"]
    # The public call builds a Stream object, which takes longer than a launch.
    raw = torch_parts().raw_stream
    handle = raw(ordinal) if raw else torch.cuda.current_stream(ordinal).cuda_stream
    return int(handle) or LEGACY_STREAM


def current_streams(ordinal: int) -> set[int]:
    """Those of the libraries in use, and the default stream."""
    streams = {LEGACY_STREAM}
    if "cupy" in sys.modules:
        streams.add(cupy_stream(ordinal))
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        streams.add(torch_stream(ordinal))
    return streams
