"""Hosts in network namespaces of their own, on a hub that loses and delays packets."""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

_NEW_NETWORK, _SET_INTERFACE, _BARE_TAP = 0x4000_0000, 0x4004_54CA, 0x1002


class Host:
    """A thread with a namespace. Sockets that it opens stay there, whoever uses them."""

    def __init__(self, number, mtu):
        self.addresses = {4: f"192.0.2.{number}", 6: f"2001:db8::{number}"}
        self._thread = ThreadPoolExecutor(1)
        self.run(self._set_up, mtu)

    def _set_up(self, mtu):
        assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
        self.tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self.tap, _SET_INTERFACE, struct.pack("16sH22x", b"wire", _BARE_TAP))
        commands = f"""link set wire mtu {mtu} txqueuelen 10000 up
            link set lo up
            address add {self.addresses[4]}/24 dev wire
            address add {self.addresses[6]}/64 dev wire nodad
        """
        subprocess.run(["ip", "-batch", "-"], input=commands.strip(), text=True, check=True)

    def run(self, function, *arguments, **options):
        return self._thread.submit(function, *arguments, **options).result()

    def close(self):
        os.close(self.tap)
        self._thread.shutdown()


class Hub:
    """Only UDP is lost, for each host on its own. `fragments` and `hops` tell of what passed."""

    def __init__(self, count, mtu, delay):
        self.hosts = [Host(number + 1, mtu) for number in range(count)]
        self.loss, self.delay, self.fragments, self.hops = 0.0, delay, 0, set()
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._forward)

    def _forward(self):
        taps, line, rng = [host.tap for host in self.hosts], deque(), random.Random(0)
        while not self._stop.is_set():
            for tap in select.select(taps, [], [], 0.001 if line else 0.02)[0]:
                data = os.read(tap, 65536)
                old, new = data[12:14] == b"\x08\0", data[12:14] == b"\x86\xdd"
                self.fragments += (old and bool(data[20] & 0x20)) or (new and data[20] == 44)
                if udp := (old and data[23] == 17) or (new and data[20] == 17):
                    self.hops.add(data[22 if old else 21])
                for other in taps:
                    if other != tap and not (udp and rng.random() < self.loss):
                        line.append((time.monotonic() + self.delay, other, data))
            while line and line[0][0] <= time.monotonic():
                os.write(*line.popleft()[1:])

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._thread.join()
        for host in self.hosts:
            host.close()
