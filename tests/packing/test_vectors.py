"""The reference cases that MPICH and Open MPI gave, where they lie beside the checkout."""

import json
import os
import zlib
from pathlib import Path

import pytest
from arrays import download, upload

import dunnage as dn

FOLDER = Path(os.environ.get("DUNNAGE_TEST_VECTORS", Path(__file__).parents[3] / "shared/vectors"))
PATH = FOLDER / "datatypes.jsonl"

pytestmark = pytest.mark.skipif(not PATH.exists(), reason="needs the reference vectors")


def build(description):
    ((name, given),) = description.items()
    if name == "named":
        return getattr(dn.types, given.removeprefix("MPI_"))
    if name == "dup":
        return build(given["oldtype"])
    arguments = {key.removeprefix("array_of_"): value for key, value in given.items()}
    arguments.pop("ndims", None)
    if "displacements" in arguments:
        del arguments["count"]
    for key, convert in {
        "oldtype": build,
        "types": lambda types: list(map(build, types)),
        "order": lambda order: order.removeprefix("MPI_ORDER_")[0],
        "distribs": lambda ways: [way.removeprefix("MPI_DISTRIBUTE_").lower() for way in ways],
        "dargs": lambda dargs: [None if isinstance(darg, str) else darg for darg in dargs],
    }.items():
        if key in arguments:
            arguments[key] = convert(arguments[key])
    return getattr(dn.types, name)(**arguments)


@pytest.mark.parametrize("part", range(4))
def test_every_reference_case(device, part):
    cases = [json.loads(line) for line in PATH.read_text().splitlines()]
    assert len(cases) == 300
    for case in cases[part::4]:
        name, datatype = case["name"], build(case["type"])
        for bound in ("size", "lb", "extent", "true_lb", "true_extent"):
            assert case[bound] in (None, getattr(datatype, bound)), (name, bound)
        place = (datatype, case["count"], case["origin"])
        source = dn.typed(upload(bytes.fromhex(case["buffer"]), device), *place)
        for datarep, key in (("native", "packed"), ("external32", "external32")):
            message = dn.pack(source, datarep=datarep)
            assert download(message).hex() == case[key], (name, datarep)
            zeros = upload(bytes(case["buffer_bytes"]), device)
            if case["overlap"]:
                with pytest.raises(ValueError, match="twice"):
                    dn.unpack(message, dn.typed(zeros, *place), datarep=datarep)
            else:
                dn.unpack(message, dn.typed(zeros, *place), datarep=datarep)
                assert zlib.crc32(download(zeros)) == case["unpacked_crc32"], (name, datarep)
