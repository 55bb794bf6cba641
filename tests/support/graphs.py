"""Capturing a stream's work, on the simulated GPU or a real one."""

from contextlib import contextmanager

from dunnage.memory import parse_device


@contextmanager
def capture(stream):
    """Gives a function that queues the captured work on the stream again."""
    gpu = parse_device(stream.device).gpu
    if gpu.simulated:
        with gpu.capture(stream.handle) as work:
            yield lambda: [gpu.enqueue(stream.handle, each) for each in work]
        return
    import cupy

    own, made = cupy.cuda.Stream.from_external(stream), []
    own.begin_capture()
    try:
        yield lambda: made[0].launch(own)
    finally:
        made.append(own.end_capture())
