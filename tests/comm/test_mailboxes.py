from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from dunnage.comm.transports.mailboxes import open_mailboxes
from dunnage.comm.wires import BRIEF_BYTES


def test_more_messages_than_a_ring_holds_arrive_by_tag_and_in_order():
    barrier, board = Barrier(2, timeout=60), {}

    def join(rank):
        def gather(step, own):
            board[step, rank] = own
            barrier.wait()
            return [board[step, 0], board[step, 1]]

        return open_mailboxes(rank, gather)[1 - rank]

    with ThreadPoolExecutor(2) as pool:
        sender, receiver = pool.map(join, range(2))
    for n in range(700):
        sender.send(n % 3, memoryview(n.to_bytes(BRIEF_BYTES)))
    assert not sender.sent()
    into, found = memoryview(bytearray(BRIEF_BYTES)), []
    for tag in (2, 0, 1):
        for _ in range(700):
            sender.sent()
            found += [int.from_bytes(into)] if receiver.take(tag, into) else []
    assert found == [*range(2, 700, 3), *range(0, 700, 3), *range(1, 700, 3)]
    assert sender.sent()
    assert sender.alive()
    del receiver
    assert not sender.alive()
