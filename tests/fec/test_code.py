import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import download, expected_message, random_array, random_bytes, twin_of, upload
from hypothesis import given, strategies as st
from ldgm import damaged, determined, draws, reference_block, reference_rows

import dunnage as dn
from dunnage.fec import LDGM, Unrecoverable
from dunnage.memory import parse_device


def mask(code, fraction, seed=0):
    return np.random.default_rng(seed).random(code.k + code.m) < fraction


def test_the_references_random_numbers():
    assert next(x for n, x in enumerate(draws(1), 1) if n == 10_000) == 1043618065


@given(k=st.integers(2, 70), m=st.integers(2, 70), rng=st.randoms(use_true_random=True))
def test_a_frame_comes_back_exactly_when_it_is_determined(device, k, m, rng):
    c, seed = rng.randint(2, min(m, rng.choice([3, 9, 63]))), rng.randint(1, 2**31 - 2)
    code, rows = LDGM(k, m, c, seed), reference_rows(k, m, c, seed)
    payload = random_bytes(rng.randrange(rng.choice([9, 90, 1200]) * k), seed).tobytes()
    block, skew = reference_block(rows, k, payload), rng.choice([0, 0, 1, 4])
    out = upload(b"\7" * (len(block) + skew), device)[skew:]
    assert download(code.encode(upload(payload, device), out=out)) == block
    for _ in range(4):
        lost = np.zeros(k + m, bool)
        lost[rng.sample(range(k + m), rng.randint(m // 2, m + 1))] = True
        arrived = upload(bytes(skew) + bytes(damaged(block, lost)), device)[skew:]
        if determined(rows, k, lost):
            assert download(code.decode(arrived, lost=lost)) == payload
        else:
            with pytest.raises(Unrecoverable):
                code.decode(arrived, lost=lost)
            assert download(arrived) == bytes(damaged(block, lost))


@pytest.mark.parametrize("home", ["cpu", "pinned", "gpu"])
@pytest.mark.parametrize("place", ["cpu", "gpu", "sim:1"])
def test_a_code_computes_on_one_device_for_data_on_another(gpu, home, place):
    home, place = (gpu if name == "gpu" else name for name in (home, place))
    code, x = LDGM(64, 32, 5, device=place), random_array((300, 70), ">f4")
    expected = reference_block(reference_rows(64, 32, 5, 1), 64, expected_message(x.T))
    block = code.encode(twin_of(x, home).T)
    assert (isinstance(block, np.ndarray), download(block)) == (home != gpu, expected)
    for other in ("cpu", gpu):
        out = dn.empty(len(expected), "u1", other)
        assert download(code.encode(twin_of(x, home).T, out)) == expected
    for fraction in (0, 0.25):
        arrived = upload(damaged(expected, mask(code, fraction)), home)
        frame = code.decode(arrived, lost=mask(code, fraction))
        assert download(frame) == download(arrived[4:][: x.nbytes]) == expected_message(x.T)


def test_coding_on_a_stream_is_ordered_on_it(gpu):
    code, stream, x = LDGM(64, 64), dn.Stream(gpu), random_bytes(9000)
    source, frame = upload(x, gpu), dn.empty(9000, "u1", gpu)
    dn.copy(frame, source, stream)
    block = code.encode(frame, stream=stream)
    assert download(code.decode(block, lost=mask(code, 0.3), stream=stream)) == bytes(x)


def test_a_frame_may_lie_in_its_own_block(device):
    code, x = LDGM(64, 64), random_bytes(9000)
    for start in (4, 0, 5000):
        out = upload(bytes(code.block_bytes(9000)), device)
        dn.copy(out[start:][:9000], x)
        assert download(code.encode(out[start:][:9000], out)) == bytes(code.encode(x))


@pytest.mark.parametrize(
    ("k", "m", "c", "nbytes", "loss"),
    [(64, 64, 5, 4_194_045, 0.3), (8191, 2000, 5, 99_999, 0.18), (2000, 2000, 63, 9000, 0.48)],
)
def test_codes_beyond_ultragrids_limits(device, k, m, c, nbytes, loss):
    code, x = LDGM(k, m, c), random_bytes(nbytes)
    arrived = damaged(download(code.encode(upload(x, device))), mask(code, loss))
    assert download(code.decode(upload(arrived, device), lost=mask(code, loss))) == bytes(x)
    assert len(code.ultragrid_objections(nbytes)) == 1


@given(rng=st.randoms(use_true_random=True))
def test_intervals_may_overlap_and_cut_symbols(rng):
    code, rows, x = LDGM(16, 16, 3), reference_rows(16, 16, 3, 1), random_bytes(150)
    block = code.encode(x)
    starts = [rng.randrange(len(block)) for _ in range(rng.choice([0, 20, 40, 80]))]
    intervals = [(start, min(rng.randrange(30), len(block) - start)) for start in starts]
    covered = np.zeros(len(block), bool)
    for start, length in intervals:
        covered[start : start + length] = True
    block[~covered] ^= 0xFF
    if determined(rows, 16, ~covered.reshape(32, -1).all(1)):
        assert bytes(code.decode(block, intervals)) == bytes(x)
    else:
        with pytest.raises(Unrecoverable):
            code.decode(block, intervals)


def test_a_read_only_block_is_copied_and_a_writable_one_repaired():
    code, lost = LDGM(), mask(LDGM(), 0.2)
    arrived = bytes(damaged(code.encode(b"a frame"), lost | (np.arange(896) == 1)))
    lost[1] = True
    writable = bytearray(arrived)
    assert bytes(code.decode(arrived, lost=lost)) == b"a frame" != arrived[4:11]
    assert bytes(code.decode(writable, lost=lost)) == b"a frame" == writable[4:11]


def test_threads_share_a_code_and_a_large_block_shares_threads():
    code, x = pickle.loads(pickle.dumps(LDGM(100, 80))), random_bytes(3_000_000)
    block = code.encode(x)
    assert bytes(block) == reference_block(reference_rows(100, 80, 5, 1), 100, bytes(x))

    def decode(seed):
        lost = mask(code, 0.3, seed)
        return np.array_equal(code.decode(damaged(block, lost), lost=lost), x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(decode, range(12)))


@pytest.mark.parametrize("home", ["pinned", "sim:7"])
def test_a_steady_stream_allocates_nothing(home, monkeypatch):
    code, frame = LDGM(64, 64, device="sim:7"), upload(random_bytes(9000), home)
    out = code.encode(frame)
    for seed in range(30):
        if seed == 5:
            monkeypatch.setattr(parse_device("sim:7").gpu, "allocate", None)
        code.decode(code.encode(frame, out), lost=mask(code, 0.2, seed))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: LDGM(k=1), ValueError, "k must be from 2 to 8,191"),
        (lambda: LDGM(m=8192), ValueError, "m must be"),
        (lambda: LDGM(c=64), ValueError, "c must be"),
        (lambda: LDGM(m=4), ValueError, "m is only 4"),
        (lambda: LDGM(seed=0), ValueError, "seed must be"),
        (lambda: LDGM(k=5.0), TypeError, "k must be an integer"),
        (lambda: LDGM(device="gpu"), ValueError, "unknown device"),
        (lambda: LDGM().encode(np.broadcast_to(0, 1 << 28)), ValueError, "format's limit"),
        (lambda: LDGM().encode(b"", bytearray(9)), ValueError, "out holds 9 bytes"),
        (lambda: LDGM().encode(b"", bytes(3584)), ValueError, "read-only"),
        (lambda: LDGM().decode(bytes(896), []), ValueError, "multiple of 3,584"),
        (lambda: LDGM().decode(b"", []), ValueError, "holds 0 bytes"),
        (lambda: LDGM().decode(bytes(3584)), TypeError, "exactly one"),
        (lambda: LDGM().decode(bytes(3584), []), Unrecoverable, "896 of"),
        (lambda: LDGM().decode(bytes(3584), [(1, 3584)]), ValueError, "does not lie within"),
        (lambda: LDGM().decode(bytes(3584), [1, 2]), ValueError, "pairs"),
        (lambda: LDGM().decode(bytes(3584), lost=[3]), TypeError, "booleans"),
        (lambda: LDGM().decode(bytes(3584), lost=[True]), ValueError, "k \\+ m is 896"),
        (lambda: LDGM().decode(b"\xfd\7" + bytes(3582), [(0, 3584)]), ValueError, "2,045 bytes"),
        (lambda: LDGM().decode(b"\xff" * 3584, [(0, 3584)]), ValueError, "has -1 bytes"),
        (lambda: LDGM.for_loss(5, 1000), ValueError, "fraction"),
        (lambda: LDGM.for_loss(0.2, 64 << 20), ValueError, "several blocks"),
        (lambda: LDGM.for_loss(0.0, 1 << 40), ValueError, "format's limit"),
        (lambda: LDGM.for_ultragrid(0.11, 144_000), ValueError, "up to 0.1"),
        (lambda: LDGM.for_ultragrid(0.05, 1_000_000), ValueError, "nothing near"),
        (lambda: LDGM.for_ultragrid(0.05, 144_000, 9000), ValueError, "2,000,000"),
    ],
)
def test_bad_input_is_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_ultragrids_table():
    assert repr(LDGM.for_ultragrid(0.03, 160_500)) == "LDGM(k=1500, m=450, c=6, seed=1)"
    with pytest.warns(UserWarning, match="4,147,200"):
        assert LDGM.for_ultragrid(0.02, 3_000_000, 5250).m == 180


@pytest.mark.parametrize(
    ("loss", "nbytes"), [(0.05, 10), (0.3, 3000), (0.1, 100_000), (0.05, 1 << 20), (0.01, 16 << 20)]
)
def test_for_loss_keeps_its_promise(loss, nbytes):
    code, rng = LDGM.for_loss(loss, nbytes), np.random.default_rng(1)
    size, symbols, failures = code.symbol_bytes(nbytes), code.k + code.m, 0
    block, trials = np.zeros(4 * symbols, np.uint8), 2000 if nbytes < 2 << 20 else 300
    for _ in range(trials):
        packets = rng.random((symbols, -(-size // 1400))) < loss
        try:
            code.decode(block, lost=packets.any(1).repeat(max(1400 // size, 1))[:symbols])
        except Unrecoverable:
            failures += 1
    assert failures <= trials // 1000
    assert nbytes < 1 << 20 or code.m < 0.11 * code.k


def test_a_matrix_file_is_read_back_in_either_byte_order(tmp_path):
    code, path = LDGM(8, 4, 2), tmp_path / "ldgm_matrix-8-4-2-1.bin"
    code.write_matrix(path)
    rows = [[0, 1, 4, 5, 8, -1], [1, 2, 3, 7, 9, 8], [0, 2, 5, 6, 10, 9], [3, 4, 6, 7, 11, 10]]
    assert path.read_bytes() == b"8 4 6\n" + np.array(rows, "<i4").tobytes()
    assert repr(LDGM.read_matrix(path)) == repr(code)
    (other := tmp_path / "ldgm_matrix-8-4-2-2.bin").write_bytes(
        b"8 4 6\n" + np.array(rows, ">i4").tobytes()
    )
    assert LDGM.read_matrix(other).seed is None
    assert bytes(LDGM.read_matrix(other).encode(b"some text")) == bytes(code.encode(b"some text"))


def test_a_damaged_matrix_file_is_refused_or_is_another_sound_code(tmp_path):
    path, rng, accepted = tmp_path / "matrix", random.Random(0), 0
    LDGM(12, 5, 2).write_matrix(path)
    whole = path.read_bytes()
    for _ in range(1500):
        at, data = rng.randrange(len(whole)), bytearray(whole)
        new = rng.choice([bytes([rng.randrange(20)]), b"\xff" * 4, b"99999", rng.randbytes(2), b""])
        data[at : rng.choice([at + len(new)] * 4 + [at + 1, None])] = new
        path.write_bytes(data)
        try:
            code = LDGM.read_matrix(path)
        except ValueError as error:
            assert str(path) in str(error)  # noqa: PT017
            continue
        accepted += 1
        rows = np.frombuffer(data.partition(b"\n")[2], "<i4").reshape(5, -1).tolist()
        rows = [[entry for entry in row if 0 <= entry < 12] for row in rows]
        assert bytes(code.encode(whole)) == reference_block(rows, 12, whole)
    assert 0 < accepted < 1000
