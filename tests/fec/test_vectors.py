"""UltraGrid's own answers."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
from arrays import download, upload
from ldgm import damaged

from dunnage.fec import LDGM, Unrecoverable

FOLDER = os.environ.get("DUNNAGE_TEST_VECTORS", Path(__file__).parents[3] / "shared/vectors")


def test_the_smallest_case(device):
    payload = bytes.fromhex("62a9c5d93a91410f2038c6e14d1a6fa002c129f2c8")
    block = download(LDGM(8, 4, 2, 1).encode(upload(payload, device)))
    assert block.hex() == f"15000000{payload.hex()}000000000000003872838b4072c1bca522a94100000000"


def test_every_case(device, tmp_path):
    path = Path(FOLDER, "ldgm.jsonl")
    if not path.exists():
        pytest.skip("needs ldgm.jsonl")
    cases = list(map(json.loads, path.read_text().splitlines()))
    assert cases
    for case in cases:
        name, code = case["name"], LDGM(case["k"], case["m"], case["c"], case["seed"])
        code.write_matrix(tmp_path / "matrix")
        assert (
            hashlib.sha256((tmp_path / "matrix").read_bytes()).hexdigest() == case["matrix_sha256"]
        )
        payload = hashlib.shake_128(name.encode()).digest(case["frame_len"])
        block = download(code.encode(upload(payload, device)))
        assert hashlib.sha256(block).hexdigest() == case["encoded_sha256"], name
        assert code.symbol_bytes(len(payload)) == case["symbol_size"]
        assert (not code.ultragrid_objections(len(payload))) == case["cli_legal"]
        for loss in case["losses"]:
            words = hashlib.shake_128(f"{name}/loss/{loss['threshold']}".encode())
            lost = np.frombuffer(words.digest(2 * (code.k + code.m)), ">u2") < loss["threshold"]
            arrived = upload(damaged(block, lost), device)
            if loss["ml"]:
                assert download(code.decode(arrived, lost=lost)) == payload, (name, loss)
            else:
                with pytest.raises(Unrecoverable):
                    code.decode(arrived, lost=lost)
