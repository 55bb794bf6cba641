"""Random programs give NumPy's arrays, bit for bit."""

import os
import random
import warnings

import numpy as np
import pytest
from like_numpy import assert_same

import dunnage as dn
import dunnage.numpy as dnp
from dunnage.numpy.recording import tapes

PROGRAMS = int(os.environ.get("DUNNAGE_TEST_EXAMPLES", "100")) // 2
FIRST = int(os.environ.get("DUNNAGE_TEST_SEED", "0"))
SHAPES = [(37,), (19, 21), (18, 18), (5, 6, 17), (33, 3), (2, 3, 4, 5), (1, 40), (70, 66)]
TYPES = ["f8", "f8", "f8", "f4", "i8", "i4", "i2", "u1", "?", "f2"]
ARITHMETIC = ["+", "-", "*", "+", "-", "*", "/", "//", "%"]


class Program:
    """Lines of text, which are run under NumPy as they are drawn."""

    def __init__(self, seed):
        self.random, self.lines, self.failing = random.Random(seed), [], {}
        self.shape, self.seed = self.random.choice(SHAPES), seed
        self.types = self.random.choice([["f8"], TYPES, TYPES])
        self.names = self.start(np)
        for _ in range(3):
            self.run(self.new())
        for _ in range(self.random.randint(5, 30)):
            self.run(self.statement())

    def start(self, module):
        return {
            "np": module,
            "numpy": np,
            "values": np.random.default_rng(self.seed),
            "spare": module.ones(self.shape),
        }

    def arrays(self):
        own = (name for name, x in self.names.items() if type(x) is np.ndarray and name[0] == "a")
        return [name for name in own if 0 < self.names[name].size < 50_000] or ["spare"]

    def value(self, text):
        with warnings.catch_warnings(action="ignore"):
            return eval(text, self.names)

    def run(self, line):
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, self.names)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            self.failing[len(self.lines)] = type(error)
        self.lines.append(line)

    def name(self):
        return f"a{self.random.randrange(6)}"

    def new(self):
        dtype, order = self.random.choice(self.types), self.random.choice("CCCF")
        values = f"(values.random({self.shape}) * 40 - 8).astype('{dtype}', '{order}')"
        makers = [f"np.array({values})"] * 4 + [f"np.ones({self.shape}, '{dtype}', '{order}')"]
        return f"{self.name()} = {self.random.choice(makers)}"

    def window(self, length, wanted):
        step = self.random.choice([1] * 6 + [-1, 2, -2, 3])
        step = step if (wanted - 1) * abs(step) < length else 1
        low = self.random.randint(0, length - (wanted - 1) * abs(step) - 1)
        high = low + (wanted - 1) * abs(step)
        return f"{low}:{high + 1}:{step}" if step > 0 else f"{high}:{low - 1 if low else ''}:{step}"

    def view(self):
        name = self.random.choice(self.arrays())
        shape, pick = self.names[name].shape, self.random.random()
        if pick < 0.35 or not shape:
            return name
        if pick < 0.45:
            return self.random.choice(
                [f"{name}.T", f"{name}.reshape(-1)", f"{name}.ravel()", f"{name}[None]"]
            )
        parts = [
            str(self.random.randrange(-n, n))
            if self.random.random() < 0.12
            else self.window(n, max(1, n - self.random.choice([0, 1, 2, 2, n // 2])))
            for n in shape
        ]
        return f"{name}[{', '.join(parts)}, ...]"

    def operand(self, shape):
        """Something that broadcasts to the shape."""
        pick = self.random.random()
        if pick < 0.06:
            return f"(values.random({shape}) * 9).astype('{self.random.choice(self.types)}')"
        for _ in range(8):
            text = self.random.choice(self.arrays()) + self.random.choice([""] * 5 + [".T"])
            own = self.value(text).shape
            wanted = [1 if self.random.random() < 0.07 else n for n in shape][
                len(shape) - len(own) :
            ]
            if own and len(own) == len(wanted) and all(map(int.__le__, wanted, own)):
                return f"{text}[{', '.join(map(self.window, own, wanted))}]"
        return f"np.full({shape}, 3)"

    def expression(self, shape, depth):
        pick = self.random.random()
        if not depth or pick < 0.15:
            return self.operand(shape)
        x, y = (self.expression(shape, self.random.randrange(depth)) for _ in range(2))
        number = self.random.choice(["2", "0.3", "-1.5", "4", "numpy.float32(7)", "300", "True"])
        axis, shift = self.random.randrange(len(shape) or 1), self.random.randint(-3, 20)
        symbol = self.random.choice(ARITHMETIC)
        return self.random.choice(
            [f"({x} {symbol} {y})"] * 6
            + [f"({x} {symbol} {number})", f"({number} {symbol} {x})"] * 2
            + [f"np.roll({x}, {shift}, {axis})"] * 3
            + [
                f"np.where({x} > {number}, {y}, {number})",
                f"(np.maximum({x}, {y}) + 0)",
                f"np.sqrt(abs({x}))",
                f"((-{x}) ** 2)",
                f"({x} < {y})",
                f"{x}.copy()",
                f"{x}.astype('{self.random.choice(['f8', 'f4', '?'])}')",
                f"({x} + 1)[::-1]",
            ]
        )

    def reshaped(self, shape):
        size = int(np.prod(shape))
        return self.random.choice([n for n in range(1, size + 1) if not size % n] or [1]), -1

    def places(self, shape):
        """A key with index arrays."""
        parts = []
        for n in shape:
            index = [self.random.randrange(-n, n or 1) for _ in range(4)]
            listed = [f"np.array({index})", f"np.array({index})[:, None]", f"{index}"]
            parts.append(self.random.choice([*listed, ":", "::-2", "0", "None, :"]))
        return ", ".join([*parts, "..."])

    def statement(self):
        view = self.view()
        shape = self.value(view).shape
        value, other = self.expression(shape, 3), self.operand(shape)
        # Which integer a float that is out of range becomes is left open.
        bounded = value if self.value(view).dtype.kind in "fb" else f"(abs({other}) > 2) * 7"
        symbol, axis = self.random.choice("+-*"), self.random.randrange(len(shape) or 1)
        inner = ", ".join([self.random.choice(["1:-1", "1:", ":"]) for _ in shape] + ["..."])
        index = [self.random.randrange(-n, n) for n in shape[:1] * 5]
        return self.random.choice(
            [f"{self.name()} = np.asarray({value})"] * 5
            + [f"{view}[...] = {bounded}"] * 6
            + [f"{view}[...] {symbol}= {value}"] * 3
            + [f"{self.name()} = {view}", f"{self.name()} = {view}.copy()"] * 2
            + [
                self.new(),
                f"{view}[...] = 5",
                f"box = {self.random.choice(['np.ones_like', 'np.copy'])}({view}); "
                f"box[{inner}] = ({bounded})[{inner}]; {self.name()} = box",
                f"{view}[np.broadcast_to({other} > 3, {shape})] = 1",
                f"mask = np.broadcast_to({other} > 3, {shape}); {view}[mask] *= 2",
                f"{view}[{index}] = {view}[{index[::-1]}] + numpy.uint8(1)",
                f"np.add({other}, {other}, out={view}, where={self.operand(shape)} > 1)",
                f"{self.name()} = np.asarray(({value} > 1).sum({axis}))",
                f"{self.name()} = np.max({value}, {axis}, keepdims=True) + 0",
                f"{self.name()} = np.concatenate([{view}, {view}], {axis})[::2]",
                f"{self.name()} = np.cumsum({value} > 1, {axis})",
                f"{self.name()} = np.asarray(np.argmax({value}, {axis}))",
                f"{self.name()} = np.stack(np.nonzero({value} > 2))",
                f"{self.name()} = {view}.reshape({self.reshaped(shape)}) * 2",
                f"{self.name()} = np.asarray(({view} > 2).reshape({self.reshaped(shape)}).sum(0))",
                f"{self.name()} = ({view}[{self.places(shape)}] + 0).copy()",
                f"{view}[{self.places(shape)}] = {self.random.choice(['7', 'np.arange(4)'])}",
                f"np.add.at({view}, numpy.s_[{self.places(shape)}], numpy.bool(1))",
                f"{self.name()} = np.asarray(({view} > 2).astype(int) @ ({other} > 1).T)",
                f"seen = ({value}).min() + 0",
                f"seen = {view}[{(0,) * len(shape)}]",
                f"plain = numpy.ones({shape}); a0 = np.asarray({view} + plain); plain += 1",
                f"plain = numpy.ones({shape}); {self.name()} = np.asarray(plain); plain += {other}",
            ]
        )

    def check(self):
        names = self.start(dnp)
        for number, line in enumerate(self.lines):
            with warnings.catch_warnings(action="ignore"):
                if number not in self.failing:
                    exec(line, names)
                    continue
                with pytest.raises(self.failing[number]):
                    exec(line, names)
        assert type(names.get("plain")) is type(self.names.get("plain"))
        for name in self.names.keys() & {"seen", "plain", *self.arrays()}:
            assert_same(names[name], self.names[name], note=name)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + PROGRAMS))
def test_a_random_program_gives_numpys_bits(device, seed, monkeypatch):
    check(device, seed, monkeypatch)


@pytest.mark.skipif("DUNNAGE_TEST_DEVICES" in os.environ, reason="the devices are given")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + PROGRAMS // 2))
def test_it_does_so_on_several_devices_at_once(seed, monkeypatch):
    check(
        ["cpu,cpu", "cpu,cpu,cpu,cpu", "cpu=1,sim:0=2", ["cpu"] * 6, "cpu=5,cpu=1"][seed % 5],
        seed,
        monkeypatch,
    )


def check(device, seed, monkeypatch):
    dnp.configure(device, [0, 0, 0, 600][seed % 4])
    monkeypatch.setattr(tapes, "MOST_STATEMENTS", [1024, 1024, 12][seed % 3])
    monkeypatch.setattr("dunnage.numpy.fusion.host.HostTarget.least_moved", 0)
    monkeypatch.setattr("dunnage.numpy.fusion.gpu.GpuTarget.least_moved", 0)
    monkeypatch.setattr("dunnage.numpy.fusion.host._TASK_WORK", [1 << 17, 500][seed % 5 == 0])
    monkeypatch.setattr("dunnage.numpy.splitting.aligning._FAN_IN", [16, 2][seed % 2])
    monkeypatch.setattr("dunnage.numpy.ranks.tapes.REPLICATED_BYTES", [1 << 18, 50][seed % 9 < 3])
    if seed % 7 < 2:
        # What only arrays of gigabytes would reach.
        monkeypatch.setattr("dunnage.numpy.fusion.host._STREAMED_ROW", 0)
        monkeypatch.setattr("dunnage.numpy.fusion.host.cache_bytes", lambda: 0)
        monkeypatch.setattr("dunnage.numpy.fusion.gpu._NARROW_REACH", 0)
        monkeypatch.setattr("dunnage.numpy.fusion.gpu._ENOUGH_BLOCKS", 1)
    dn.release_memory()
    program = Program(seed)
    print("\n".join(program.lines))
    program.check()
