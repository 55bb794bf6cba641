"""Datatypes against a live MPI library."""

import contextlib

import numpy as np
import pytest
from arrays import random_bytes
from hypothesis import assume, given, strategies as st
from processes import output_of
from typemaps import build, descriptions, in_a_buffer, model_of

import dunnage as dn
from dunnage import types as t
from dunnage.cli import main
from dunnage.layout import NAMED

MPI = pytest.importorskip("mpi4py.MPI")

# The libraries crash on some empty types, and MPICH on external32 of mixed ones.
NAMES = ("BYTE", "SHORT", "INT", "DOUBLE", "C_FLOAT_COMPLEX")
filled = descriptions(names=NAMES, least=1)

only_mpich = pytest.mark.skipif(
    MPI.get_vendor()[0] != "MPICH", reason="Open MPI misreads some types"
)


def mpi_pack(memory, theirs, count, origin):
    # A message to oneself, since mpi4py's Pack takes no count and divides by the extent.
    message = np.empty(count * theirs.size, np.uint8)
    start = MPI.buffer.fromaddress(memory.ctypes.data + origin, 0)
    MPI.COMM_SELF.Sendrecv([start, count, theirs], 0, 0, [message, MPI.PACKED], 0, 0)
    return message.tobytes()


def mpi_build(description, made):
    """The library's own type for a description, with whatever bounds it gives it."""
    name, *arguments = description
    if not arguments:
        return getattr(MPI, name)
    if name == "struct":
        theirs = MPI.Datatype.Create_struct(
            *arguments[:2], [mpi_build(m, made) for m in arguments[2]]
        )
    else:
        (old,) = (argument for argument in arguments if isinstance(argument, tuple))
        arguments.remove(old)
        if name.endswith("array"):
            arguments[-1] = MPI.ORDER_C if arguments[-1] == "C" else MPI.ORDER_F
        if name == "darray":
            arguments[3] = [getattr(MPI, f"DISTRIBUTE_{way.upper()}") for way in arguments[3]]
            arguments[4] = [darg or MPI.DISTRIBUTE_DFLT_DARG for darg in arguments[4]]
        theirs = getattr(mpi_build(old, made), f"Create_{name}")(*arguments)
    made.append(theirs)
    return theirs


@only_mpich
@given(filled, st.integers(1, 3))
def test_to_mpi_addresses_the_same_bytes(description, count):
    ours = build(description)
    _, origin, size = in_a_buffer(model_of(description), count)
    assume(ours.size and size < 1 << 22)
    memory, theirs = random_bytes(size), t.to_mpi(ours)
    assert (theirs.size, theirs.lb, theirs.extent) == (ours.size, ours.lb, ours.extent)
    assert (
        mpi_pack(memory, theirs, count, origin)
        == dn.pack(dn.typed(memory, ours, count, origin)).tobytes()
    )
    theirs.free()


@only_mpich
@given(filled, st.integers(1, 3))
def test_from_mpi_addresses_the_same_bytes(description, count):
    made = []
    theirs = mpi_build(description, made)
    ours = t.from_mpi(theirs)
    assert (ours.size, ours.lb, ours.extent) == (theirs.size, theirs.lb, theirs.extent)
    origin = abs(ours.true_lb) + ours.true_extent + count * abs(ours.extent)
    if ours.size and origin < 1 << 21:
        memory = random_bytes(2 * origin)
        wanted = mpi_pack(memory, theirs.Commit() if made else theirs, count, origin)
        assert dn.pack(dn.typed(memory, ours, count, origin)).tobytes() == wanted
    for datatype in made:
        datatype.Free()


def test_named_types_go_both_ways():
    for name, ours in NAMED.items():
        optional = name[-1].isdigit() or "FLOAT16" in name
        with contextlib.suppress(*[ValueError] * optional):
            theirs = t.to_mpi(ours)
            assert theirs.size == ours.size
            if getattr(MPI, name, None):
                assert (theirs, t.from_mpi(theirs)) == (getattr(MPI, name), ours), name
    t.to_mpi(t.INT).free()
    assert MPI.INT.size == 4
    assert t.from_mpi(t.to_mpi(t.TWOREAL)) == t.contiguous(2, t.REAL)
    assert t.from_mpi(MPI.INT.Dup()) is t.INT


@only_mpich
def test_an_empty_subarray_keeps_its_extent():
    ours = t.from_mpi(MPI.INT.Create_subarray([4], [0], [0]))
    assert (ours.size, ours.extent) == (0, 16)


def test_fortrans_parameterised_types():
    assert t.from_mpi(MPI.Datatype.Create_f90_real(10, 30)) is t.REAL8
    assert t.from_mpi(MPI.Datatype.Create_f90_integer(4)) is t.INTEGER2


@pytest.mark.parametrize(
    "ours",
    [
        t.hvector(3, 1, 40, t.C_DOUBLE_COMPLEX),
        t.vector(4, 1, -1, t.BYTE),
        t.struct([1, 1], [0, 32], [t.INT, t.resized(t.INT, 0, 8)]),
        t.hvector(2, 1, 5, t.INT),
    ],
    ids=repr,
)
def test_to_mpi_is_right_where_the_libraries_depart_from_the_standard(ours):
    memory = random_bytes(400)
    assert (
        mpi_pack(memory, t.to_mpi(ours), 2, 50) == dn.pack(dn.typed(memory, ours, 2, 50)).tobytes()
    )


def test_a_struct_of_absolute_addresses():
    x, ids = np.arange(9.0), np.arange(5, dtype="i4")
    places = [MPI.Get_address(ids), MPI.Get_address(x)]
    theirs = MPI.Datatype.Create_struct(
        [2, 1], places, [MPI.INT, MPI.DOUBLE.Create_vector(3, 1, 4)]
    )
    message = np.empty(32, np.uint8)
    MPI.COMM_SELF.Sendrecv([MPI.BOTTOM, 1, theirs.Commit()], 0, 0, [message, MPI.PACKED], 0, 0)
    assert dn.pack(*dn.absolute(t.from_mpi(theirs), x, ids)).tobytes() == message.tobytes()


def test_what_cannot_be_converted():
    freed = MPI.INT.Create_contiguous(2)
    freed.Free()
    with pytest.raises(ValueError, match="it was freed"):
        t.from_mpi(freed)
    with pytest.raises(TypeError, match="mpi4py Datatype"):
        t.from_mpi(t.INT)
    with pytest.raises(TypeError, match="from_mpi"):
        dn.typed(bytes(4), MPI.INT)
    code = """
        import sys, dunnage as dn
        sys.modules["mpi4py"] = None
        try:
            dn.types.to_mpi(dn.types.INT)
        except ImportError as error:
            print(error)
    """
    assert "'mpi' extra" in output_of(code)


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    assert stop.value.code == 0


def test_unpack_reads_what_mpi_io_wrote(tmp_path):
    records = np.array([(n - 2, (n, 0.5, -n)) for n in range(4)], [("id", "i8"), ("x", "f8", 3)])
    file = MPI.File.Open(MPI.COMM_SELF, str(tmp_path / "f"), MPI.MODE_WRONLY | MPI.MODE_CREATE)
    # MPICH cannot convert a struct of mixed types, so each field gets a view of its own.
    for number, record in enumerate(records):
        file.Set_view(100 + 28 * number, MPI.INT, MPI.INT, "external32")
        file.Write(np.array([record["id"]], "i4"))
        file.Set_view(104 + 28 * number, MPI.DOUBLE, MPI.DOUBLE, "external32")
        file.Write(record["x"].copy())
    file.Close()
    options = ["--offset", 100, "--datarep", "external32", "-o", tmp_path / "v.npy"]
    command("unpack", tmp_path / "f", "--dtype", "id:MPI_LONG, x:3DOUBLE", *options)
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), records, strict=True)
    command("unpack", tmp_path / "f", "--dtype", "id:i4,x:3f8", "--shape", 2, *options)
    assert np.load(tmp_path / "v.npy")["x"].tolist() == records["x"][:2].tolist()


def test_mpi_io_reads_what_pack_wrote(tmp_path):
    field, back = np.arange(20.0).reshape(4, 5), np.empty((4, 2))
    np.save(tmp_path / "u.npy", field)
    command(
        "pack",
        tmp_path / "u.npy",
        "--select",
        ":,2:4",
        "--datarep",
        "external32",
        "-o",
        tmp_path / "f",
    )
    file = MPI.File.Open(MPI.COMM_SELF, str(tmp_path / "f"), MPI.MODE_RDONLY)
    file.Set_view(0, MPI.DOUBLE, MPI.DOUBLE, "external32")
    file.Read(back)
    file.Close()
    assert np.array_equal(back, field[:, 2:4])


def test_a_part_that_is_used_at_every_level_is_read_once(monkeypatch):
    theirs, made = MPI.INT, []
    for _ in range(12):
        other = theirs.Create_resized(0, theirs.extent)
        theirs = MPI.Datatype.Create_struct([1, 1], [0, theirs.extent + 4], [theirs, other])
        made += [other, theirs]
    calls, struct = [], dn.layout.struct
    monkeypatch.setattr(dn.layout, "struct", lambda *a: calls.append(a) or struct(*a))
    ours, memory = t.from_mpi(theirs.Commit()), random_bytes(theirs.true_extent)
    assert len(calls) == 12
    assert dn.pack(dn.typed(memory, ours)).tobytes() == bytes(mpi_pack(memory, theirs, 1, 0))
    for each in made:
        each.free()
