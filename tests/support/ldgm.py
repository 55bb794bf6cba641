"""The LDGM format in plain Python, straight from its description."""

import numpy as np


def draws(seed):
    x = seed
    while True:
        x = x * 16807 % (2**31 - 1)
        yield x


def reference_rows(k, m, c, seed):
    stream, deck, rows = draws(seed), [p % m for p in range(c * k)], [set() for _ in range(m)]

    def draw(bound):
        return bound * next(stream) // (2**31 - 1)

    for j in np.repeat(range(k), c).tolist():
        if any(j not in rows[card] for card in deck):
            while j in rows[check := deck[place := draw(len(deck))]]:
                pass
            deck[place] = deck[0]
            del deck[0]
        else:
            while j in rows[check := draw(m)]:
                pass
        rows[check].add(j)
    for row in rows:
        while len(row) < 2:
            row.add(draw(k))
    return [sorted(row) for row in rows]


def reference_block(rows, k, payload):
    size = 4 * -(-(len(payload) + 4) // (4 * k))
    text = (len(payload).to_bytes(4, "little") + payload).ljust(k * size, b"\0")
    sources = np.frombuffer(text, np.uint8).reshape(k, size)
    parity = np.bitwise_xor.accumulate([np.bitwise_xor.reduce(sources[row]) for row in rows])
    return text + parity.tobytes()


def determined(rows, k, lost):
    """Whether the lost columns of the matrix are independent."""
    basis = {}
    for symbol in np.flatnonzero(lost).tolist():
        checks = [i for i, row in enumerate(rows) if symbol in (*row, k + i, k + max(i - 1, 0))]
        column = sum(1 << check for check in checks)
        while column.bit_length() in basis:
            column ^= basis[column.bit_length()]
        if not column:
            return False
        basis[column.bit_length()] = column
    return True


def damaged(block, lost):
    """A copy of a block's bytes, with junk in the lost symbols."""
    symbols = np.frombuffer(bytes(block), np.uint8).reshape(len(lost), -1).copy()
    symbols[lost] ^= 0x5A
    return symbols.ravel()
