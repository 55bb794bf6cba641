"""What a receiver loses by itself is counted and named, and a replay is no new frame."""

import ctypes

import numpy as np
import pytest
from processes import finish, start
from relay import all_frames, packets_of, play, wait_until

from dunnage.udp import Receiver


def test_frames_that_come_while_the_gil_is_held_are_all_accounted_for():
    code = """
        import numpy as np, dunnage as dn
        with dn.udp.Sender({!r}, rate=100e6) as sender:
            for _ in range(100):
                sender.send(np.zeros(1 << 20, "u1"))
    """
    with Receiver(frame_timeout=0.5) as rx:
        sender = start(code.format(rx.address))
        # This keeps the GIL until the sender has ended and closed its output.
        ctypes.PyDLL(None).read(sender.stdout.fileno(), ctypes.create_string_buffer(1), 1)
        finish(sender)
        with pytest.warns(RuntimeWarning, match="faster than it could take them") as warned:
            wait_until(lambda: (stats := rx.stats).delivered + stats.lost == 100)
        assert len(warned) == 1
        assert rx.stats.lost > 30
        assert rx.stats.dropped > 700 * (rx.stats.lost - 2)


def test_a_frame_that_is_pushed_out_of_the_queue_gives_a_warning():
    frames = packets_of(b"a", b"b")
    with Receiver(max_queued=1) as rx, pytest.warns(RuntimeWarning, match="max_queued"):  # noqa: PT031
        play(rx, frames[0] + frames[1])
        wait_until(lambda: rx.stats.lost)
        assert rx.receive(5).tobytes() == b"b"


def test_a_signed_frame_is_delivered_once_from_whatever_port(monkeypatch):
    monkeypatch.setattr("dunnage.udp.assembly.MOST_SENDERS", 2)
    senders = [packets_of(np.full(9, n), key=b"secret")[0] for n in range(4)]
    with Receiver(key=b"secret") as rx:
        for packets in [senders[0], *senders, *senders]:
            play(rx, packets)
        frames = all_frames(rx)
    assert [frame.array[0] for frame in frames] == [0, 1, 2, 3]
    assert frames[0].sender[0] == "127.0.0.1"
