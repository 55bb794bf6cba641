"""The LDGM code: `python benchmarks/ldgm.py [speed] [gpu] [recovery] [promise] [--plot FILE]`."""

import argparse
import itertools
import math

import numpy as np
from timing import header, medians, processor, row

import dunnage as dn
from dunnage.fec import LDGM, Unrecoverable

CODES = [(512, 384, 5), (1024, 256, 5)]
RNG = np.random.default_rng(0)


def decoder(code, block, frame):
    """Decodes with a new pattern of 5% loss at each call."""
    masks = RNG.random((2000, code.k + code.m)) < 0.05
    spoiled = np.array(dn.asarray(block, "cpu")).reshape(len(masks[0]), -1)
    spoiled[masks[0]] = 0
    dn.copy(block, spoiled.ravel())
    assert np.array_equal(dn.asarray(code.decode(block, lost=masks[0]), "cpu"), frame)
    code.encode(frame, block)
    turns = itertools.cycle(masks)
    return lambda: code.decode(block, lost=next(turns))


def raptorq_pair(k, m, frame):
    import raptorq

    data, size = frame.tobytes(), len(frame) // k

    def encode():
        return raptorq.Encoder.with_defaults(data, size).get_encoded_packets(m)

    arrived = [packet for packet in encode() if RNG.random() > 0.05]

    def decode():
        state = raptorq.Decoder.with_defaults(len(data), size)
        return next(filter(None, map(state.decode, arrived)))

    assert decode() == data
    return encode, decode


def zfec_pair(k, m, frame):
    """Reed-Solomon over bytes has 256 symbols at most, so this is 128 sources at the same rate."""
    import zfec

    total = 128 * (k + m) // k
    encoder, solver = zfec.Encoder(128, total), zfec.Decoder(128, total)
    shares = [share.tobytes() for share in frame.reshape(128, -1)]
    numbers = np.flatnonzero(RNG.random(total) > 0.05)[:128].tolist()
    arrived = encoder.encode(shares, numbers)

    def decode():
        return solver.decode(list(arrived), list(numbers))

    assert b"".join(decode()) == frame.tobytes()
    return lambda: encoder.encode(shares), decode


def speed():
    dn.set_num_threads(1)
    print(f"{processor()}; one thread; GB/s of payload")
    names = ["encode", "decode", "raptorq encode", "decode", "zfec encode", "decode"]
    header("k, m, c", "MiB", "memcpy", *names, "encode / memcpy", "decode / memcpy")
    for (k, m, c), mebibytes in itertools.product(CODES, (1, 8)):
        code, frame = LDGM(k, m, c), RNG.integers(0, 256, mebibytes << 20, np.uint8)
        block, other = code.encode(frame), np.empty_like(frame)
        contenders = [
            lambda other=other, frame=frame: np.copyto(other, frame),
            lambda code=code, frame=frame, block=block: code.encode(frame, block),
            decoder(code, block, frame),
            *raptorq_pair(k, m, frame),
            *zfec_pair(k, m, frame),
        ]
        times = medians(dict(enumerate(contenders)), rounds=15)
        rates = [frame.nbytes / time / 1e3 for time in times.values()]
        row(f"{k}, {m}, {c}", mebibytes, *rates, *(f"{rate / rates[0]:.0%}" for rate in rates[1:3]))


def gpu():
    print("GB/s of payload")
    header("k, m, c", "64 MiB frames in", "encode", "decode", "plain copy to the GPU")
    frame = RNG.integers(0, 256, 64 << 20, np.uint8)
    for (k, m, c), home in itertools.product(CODES, ("cuda:0", "pinned")):
        code, source = LDGM(k, m, c, device="cuda:0"), dn.asarray(frame, home)
        block, plain = code.encode(source), dn.CopyPlan((dn.asarray(frame, "cuda:0"), source))
        assert np.array_equal(dn.asarray(block, "cpu"), LDGM(k, m, c).encode(frame))
        contenders = [
            lambda code=code, source=source, block=block: code.encode(source, block),
            decoder(code, block, frame),
            plain.run,
        ]
        times = medians(dict(enumerate(contenders)), 0.2, 15)
        row(f"{k}, {m}, {c}", home, *(frame.nbytes / time / 1e3 for time in times.values()))


def recovered(code, masks):
    block, count = np.zeros(4 * (code.k + code.m), np.uint8), 0
    for mask in masks:
        try:
            code.decode(block, lost=mask)
            count += 1
        except Unrecoverable:
            pass
    return count


def recovery(plot):
    header("k, m, c", "highest loss at which 99% come back", "the same for a perfect code")
    curves = {}
    for k, m, c in CODES:
        code, losses = LDGM(k, m, c), np.arange(0.6, 1.15, 0.0025 * (k + m) / m) * m / (k + m)
        losses = np.unique(np.round(losses * 400) / 400)
        ours, perfect = curves[k, m, c] = [], []
        for loss in losses:
            masks = RNG.random((2000, k + m)) < loss
            ours.append((loss, recovered(code, masks) / len(masks)))
            perfect.append((loss, np.mean(masks.sum(1) <= m)))
        limits = (max(loss for loss, share in curve if share >= 0.99) for curve in (ours, perfect))
        row(f"{k}, {m}, {c}", *(f"{limit:.2%}" for limit in limits))
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((6.4, 3.2), layout="constrained")
        axes = figure.subplots()
        for n, (name, (ours, perfect)) in enumerate(curves.items()):
            axes.plot(*100 * np.transpose(ours), f"C{n}", label=f"k, m, c = {name}")
            axes.plot(*100 * np.transpose(perfect), f"C{n}:", label="a perfect code of that size")
        axes.set(xlabel="symbols lost at random, %", ylabel="frames recovered, %")
        axes.legend(loc="center", fontsize="small", frameon=False)
        figure.savefig(plot, dpi=100)


def promise():
    header("frame bytes", "packet loss", "k, m, c", "frames", "failed")
    sizes = [10, 1000, 10_000, 100_000, 400_000, 4 << 20, 32 << 20]
    for nbytes, loss in itertools.product(sizes, (0.001, 0.01, 0.05, 0.2, 0.5)):
        try:
            code = LDGM.for_loss(loss, nbytes)
        except ValueError:
            row(f"{nbytes:,}", f"{loss:.1%}", "refused")
            continue
        size, symbols = code.symbol_bytes(nbytes), code.k + code.m
        group, chance = max(1, 1400 // size), 1 - (1 - loss) ** math.ceil(size / 1400)
        trials = 20_000 if symbols < 2000 else 3000
        masks = ((RNG.random(symbols) < chance).repeat(group)[:symbols] for _ in range(trials))
        failed = trials - recovered(code, masks)
        row(f"{nbytes:,}", f"{loss:.1%}", f"{code.k}, {code.m}, {code.c}", trials, failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "recovery", "promise"])
    parser.add_argument("--plot", help="where to draw recovery against loss")
    options = parser.parse_args()
    parts = {"speed": speed, "gpu": gpu, "promise": promise}
    for part in options.parts:
        recovery(options.plot) if part == "recovery" else parts[part]()
