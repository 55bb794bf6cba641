"""test_platforms.py runs these where they may make network namespaces."""

import time

import numpy as np
import pytest
from arrays import random_bytes
from hosts import Hub
from relay import all_frames, wait_until

from dunnage.udp import Receiver, Sender

GROUPS = {4: "239.1.2.3", 6: "ff15::1234"}


@pytest.fixture
def hub():
    with Hub(3, mtu=1420, delay=0.02) as hub:
        yield hub


def greet(tx, *receivers):
    """The first packets wait for the neighbour's address, and few may."""
    tx.send(b"hello")
    for rx in receivers:
        assert bytes(rx.receive(10)) == b"hello"


@pytest.mark.parametrize("version", [4, 6])
def test_frames_arrive_through_loss_in_packets_that_the_route_takes_whole(hub, version):
    a, b, _ = hub.hosts
    frames = [random_bytes(nbytes) for nbytes in (64, 4000, 70_000, 600_000) * 5]
    with (
        b.run(Receiver, (b.addresses[version], 0)) as rx,
        a.run(Sender, rx.address, rate=10e6, packet_bytes=8000) as tx,
    ):
        greet(tx, rx)
        hub.loss = 0.04
        for frame in frames:
            tx.send(frame)
        assert all(np.array_equal(rx.receive(10), frame) for frame in frames)
        assert (tx.packet_bytes, hub.fragments) == ({4: 1392, 6: 1372}[version], 0)
        assert rx.stats.packet_loss == pytest.approx(0.04, abs=0.02)
        assert rx.stats.repaired >= 10


@pytest.mark.parametrize(("version", "by_address"), [(4, False), (4, True), (6, False)])
def test_all_members_of_a_group_get_its_frames(hub, version, by_address):
    (a, b, c), group, x = hub.hosts, GROUPS[version], random_bytes(200_000)

    def on(host, kind, address, **options):
        interface = host.addresses[4] if by_address else "wire"
        return host.run(kind, address, interface=interface, **options)

    with (
        on(b, Receiver, (group, 5004)) as first,
        on(c, Receiver, (group, 5004)) as second,
        on(c, Receiver, (group, 5004)) as third,
        on(c, Receiver, (group[:-1] + "5", 5004)) as outsider,
        on(a, Sender, (group, 5004), rate=10e6, ttl=7) as tx,
    ):
        hub.loss = 0.04
        for _ in range(5):
            tx.send(x)
        for rx in (first, second, third):
            assert all(np.array_equal(rx.receive(10), x) for _ in range(5))
        assert (outsider.stats.received, hub.hops, hub.fragments) == (0, {7}, 0)


def test_a_group_without_a_route_or_with_a_wrong_interface_says_so(hub):
    for kind in (Sender, Receiver):
        with pytest.raises(OSError, match="name an interface"):
            hub.hosts[0].run(kind, (GROUPS[4], 5004))
        with pytest.raises(ValueError, match="no interface 'eth9'"):
            hub.hosts[0].run(kind, (GROUPS[4], 5004), interface="eth9")


@pytest.mark.parametrize("group", [False, True])
def test_auto_follows_the_loss_up_and_down(hub, group):
    (a, b, _), x = hub.hosts, random_bytes(150_000)
    options = {"key": b"k", "interface": "wire" if group else None}
    with (
        b.run(Receiver, (GROUPS[6] if group else b.addresses[4], 5004), **options) as rx,
        a.run(Sender, rx.address, "auto", 4e6, **options) as tx,
    ):
        greet(tx, rx)
        for hub.loss, low, high in [(0, 0.03, 0.03), (0.14, 0.16, 0.25), (0, 0.03, 0.03)]:
            wait_until(lambda low=low, high=high: tx.send(x) and low <= tx.loss <= high)
            numbers = {tx.send(x) for _ in range(20)}
            assert low <= tx.loss <= high
            time.sleep(0.2)
            assert len(numbers - {frame.sequence for frame in all_frames(rx)}) <= 1
