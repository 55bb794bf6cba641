import io
import zipfile

import numpy as np
import pytest

from dunnage.files import npy_header
from dunnage.nbody import Bodies, plummer, read, write

ROWS = np.array(
    [
        [0.5, -1.25, 2, 3e-5, 4, -5.5, 6],
        [0.25, 7, 8.125, -9, 1e3, 11, 12.5],
        [0, 1, 2, 3, 4, 5, 6.5],
    ]
)
STOA = [3, 3, 1.5, *ROWS[:, 0], *ROWS[:, 1:4].ravel(), *ROWS[:, 4:].ravel()]


def lines(rows, between=" ", before="", after="\n", exact=False):
    return "".join(
        before + between.join(f"{value:{'.17f' if exact else 'g'}}" for value in row) + after
        for row in rows
    )


def wrapped(values, width):
    return lines([values[n : n + width] for n in range(0, len(values), width)])


TABLE, NEMO = lines(ROWS), wrapped(STOA[:6], 1) + wrapped(STOA[6:], 3)
SHUFFLED = ROWS[:, [1, 2, 3, 0, 6, 5, 4]]
TEXTS = {
    "stoa": NEMO,
    "stoa on one line": wrapped(STOA, 99),
    "stoa in fives": wrapped(STOA, 5),
    "stoa with potentials and a second frame": (NEMO + "-1\n-2\n-3\n") * 2,
    "stoa with accelerations": NEMO + lines(ROWS[:, :3]),
    "table": TABLE,
    "tabs and spaces": lines(ROWS, " \t", "  "),
    "commas": lines(ROWS, ", "),
    "no last line end": TABLE.strip(),
    "comments and empty rows": "# run 5\n\n" + lines(ROWS, after=" ! a star\n\n% more\n"),
    "title": "Cluster 7 of 2024\n\n" + TABLE,
    "McLuster": "#Mass_[Msun] x_[pc] y_[pc] z_[pc] vx_[km/s] vy_[km/s] vz_[km/s]\n" + TABLE,
    "McLuster, evolved": "#Mass_[Msun] x y z vx vy vz Mass_(t=0)"
    + " w" * 13
    + "\n"
    + lines(np.tile(ROWS, 3)),
    "named": "X,Y,Z,Mass (kg),V_z,vel y,VX\n" + lines(SHUFFLED, ","),
    "named in a comment": "# columns: x y z m vz vy vx\n" + lines(SHUFFLED),
    "named with tabs": "x\ty\tz\tmass [kg]\tvel z\tvel y\tvel x\n" + lines(SHUFFLED, "\t"),
    "labels": "name,x,y,z,m,vz,vy,vx,note\n" + lines(SHUFFLED, ",", '"Sun, our",', ",\n"),
    "names with blanks between tabs": "name\tm\tx\ty\tz\tvx\tvy\tvz\tr\tnote\n"
    + lines(ROWS, "\t", "Voyager 1\t", "\t5\t\n"),
    "names with signs": "2024,,,\nRun 3, 2024, 10, 12\nname,m,x,y,z,u,v,w,note\n"
    + lines(ROWS, ",", "Star #1,", ',"big; red # 2"\n'),
    "R's": '"m" "x" "y" "z" "vx" "vy" "vz"\n' + lines(ROWS, before='"Alpha Cen" '),
    "numbered names": "# 1:x1 (2)x2 3:x3 4:m 5:v3 6:v2 7:v1\n" + lines(SHUFFLED),
    "a sentence of names": "# columns are id m x y z vx vy vz\n" + lines(ROWS, before="7 "),
    "vectors": "# position velocity mass\n" + lines(np.roll(ROWS, -1, 1)),
    "short vectors": "% id, x(3), v(3), m\n" + lines(np.roll(ROWS, -1, 1), before="7 "),
    "numbered vectors": "pos_0,pos_1,pos_2,vel_0,vel_1,vel_2,mass\n"
    + lines(np.roll(ROWS, -1, 1), ","),
    "names in brackets": "# [x, y, z, vx, vy, vz, m]\n" + lines(np.roll(ROWS, -1, 1)),
    "vectors in brackets": "# (position, velocity, mass)\n" + lines(np.roll(ROWS, -1, 1)),
    "prose above names": "# positions and velocities of masses\n# mass position velocity\n" + TABLE,
    "a semicolon in a name too": "name,m,x,y,z,vx,vy,vz,note (a;b)\n"
    + lines(ROWS, ",", "a;b,", ",c\n"),
    "one vector": "# x y z velocity mass\n" + lines(np.roll(ROWS, -1, 1)),
    "vectors in order": "# the mass, position and velocity of each star\n" + TABLE,
    "a semicolon in a label": "name,m,x,y,z,vx,vy,vz\n" + lines(ROWS, ",", "Sun; G2,"),
    "a bar in a label": "name;m;x;y;z;vx;vy;vz\n" + lines(ROWS, ";", "A|B;"),
    "signs in a label between blanks": "name m x y z vx vy vz\n" + lines(ROWS, " ", "a;b|c,d "),
    "many labels": "m,x,y,z,vx,vy,vz" + ",note" * 9 + "\n" + lines(ROWS, ",", "", ",a" * 9 + "\n"),
    "spreadsheet": "My bodies;;;;\n;;;\n;m;x;y;z;vx;vy;vz;;\n"
    + lines(ROWS, ";", ";", ";;\n").replace(".", ",")
    + ";;;\n",
    "decimal commas and tabs": lines(ROWS, "\t").replace(".", ","),
    "quoted decimal commas": lines(ROWS, '"|"', '"', '"\n').replace(".", ",").replace("|", ","),
    "Fortran": TABLE.replace("1000", "1.0D+03").replace("3e-05", "3.0-005").replace("11", "+.11q2"),
    "pandas without names": "0,1,2,3,4,5,6\n" + lines(ROWS, ","),
    "pandas with its index": ",0,1,2,3,4,5,6\n" + lines(np.column_stack([range(3), ROWS]), ","),
    "a row of units": "# Msun pc pc pc km/s km/s km/s\n" + TABLE,
    "a comment of seven words": "# Plummer sphere, initial conditions, virial equilibrium assumed\n"
    + TABLE,
    "a plain comment": "# one body per line, mass comes first\n" + TABLE,
    "names with an index": "# m r[0] r[1] r[2] v[0] v[1] v[2]\n# m_i x0 y0 z0 vx0 vy0 vz0\n"
    + TABLE,
    "a title with a count": "3 bodies\n0.0 time\nSeed: 5\n" + TABLE,
    "nbabel": lines(ROWS, before="-1 ") + "\n",
    "nbabel with ids": lines(np.column_stack([range(3), ROWS])),
    "aarseth": "3 0.02 0.1 10 0.0004\n" + TABLE,
    "aarseth as a list": "3, 2*0.02, 10, 0.0004\n" + lines(ROWS, ","),
    "phi-gpu": "0000\n000003\n1.5\n" + lines(np.column_stack([range(3), ROWS])),
}


@pytest.fixture
def reading(tmp_path):
    def read_text(text, format=None):
        (tmp_path / "bodies").write_bytes(text.encode() if isinstance(text, str) else text)
        return read(tmp_path / "bodies", format)

    return read_text


@pytest.mark.parametrize("name", TEXTS)
def test_every_format_is_found_however_it_was_saved(reading, name):
    text = TEXTS[name]
    for data in (text, text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        bodies = reading(data)
        assert (
            np.column_stack([bodies.mass, bodies.position, bodies.velocity]).tolist()
            == ROWS.tolist()
        )
        assert bodies.time == (1.5 if name.startswith(("stoa", "phi")) else 0)


@pytest.mark.parametrize("name", ["a.npz", "a.csv", "a.tsv", "a.txt", "a"])
@pytest.mark.parametrize("n", [0, 1, 3, 100])
def test_what_is_written_reads_back_exactly(tmp_path, name, n):
    bodies = plummer(n)
    bodies.time = 0.1 * n
    write(tmp_path / name, bodies)
    np.testing.assert_equal(vars(read(tmp_path / name)), vars(bodies))


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a"])
@pytest.mark.parametrize("last", [0.5, -1 / 3, 2.5e-123])
@pytest.mark.parametrize("n", [1, 9])
def test_a_written_file_that_is_cut_within_its_last_number_is_refused(tmp_path, name, last, n):
    bodies, path = plummer(n), tmp_path / name
    bodies.velocity[-1, -1] = last
    write(path, bodies)
    whole = path.read_bytes()
    for cut in range(2, 26):
        path.write_bytes(whole[:-cut])
        with pytest.raises(ValueError, match="line"):
            read(path)
    path.write_bytes(whole[:-1])
    assert read(path).velocity[-1, -1] == last


def test_other_programs_read_what_is_written(tmp_path):
    bodies = Bodies(ROWS[:, 0], ROWS[:, 1:4], ROWS[:, 4:])
    for name in ("a.txt", "a.npz"):
        write(tmp_path / name, bodies)
    assert np.array_equal(np.loadtxt(tmp_path / "a.txt"), ROWS)
    assert np.array_equal(np.load(tmp_path / "a.npz")["velocity"], ROWS[:, 4:])


FIXED = "".join(" ".join(f"{value:.8e}" for value in row) + "\n" for row in ROWS)
LAMMPS = "Melt\n\n1 atoms\n1 atom types\n\n0 10 xlo xhi\n0 10 ylo yhi\n0 10 zlo zhi\n\n"
EIGHT = wrapped([7, 3, 0] + [0.125] * 8, 1) + wrapped([0.5] * 48, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NEMO[:-9], "line 11: the file ends after 21 numbers, but the 3 bodies.*take 24"),
        (TABLE[:-7], "line 3: this row has 5 values, and should have 7; the file is cut off"),
        (FIXED[:-6], "line 3: the file seems cut off in its last number"),
        ("2" + NEMO[1:], "line 10: the 2 bodies of the header end here"),
        (EIGHT, "Either the count is wrong"),
        ("1000000000000" + NEMO[1:], "the 1,000,000,000,000 bodies of its header"),
        ("4 0.02 0.1 10 0.0004\n" + TABLE, "the 4 bodies"),
        (TEXTS["phi-gpu"].replace("000003", "4"), "the 4 bodies"),
        ("3\n2\n" + NEMO[4:], "line 2: the dimension must be 3"),
        (TABLE.replace("8.125", "eight"), "line 2: 'eight' is not a number"),
        (TABLE.replace("-1.25", "1_2"), "line 1: '1_2' is not a number"),
        (NEMO.replace("11", "NaN"), "line 11: NaN is not a finite number"),
        (TABLE.replace("11", "1e999"), "line 2: 1e999 is not a finite"),
        ("# c\n\n" + TABLE.replace("0.25", "-0.25"), "line 4: the mass -0.25 is negative"),
        (lines(ROWS, ",").replace(",11,", ",,"), "line 2: value 6 is missing"),
        (lines(ROWS, ",").replace("0.25", "#DIV/0!"), "line 2: '#DIV/0!' is not a number"),
        (lines(ROWS, ";").replace("0.25", "####"), "line 2: '####' is not a number"),
        (TABLE.replace("12.5", "1.#INF"), "line 2: '1.#INF' is not a number"),
        (TABLE.replace("12.5", "12%"), "line 2: '12%' is not a number"),
        ("n,m,x,y,z,vx,vy,vz\nSun,9,,,,,,\n" + lines(ROWS, ",", "a,"), "line 2: this row has 2"),
        ("n,m,x,y,z,vx,vy,vz\nSun,1,0,0,NA,NA,NA,NA\n" + lines(ROWS, ",", "a,"), "line 2: 'NA'"),
        (" 1.00000-1.00000-2.00000-3.00000 0.1 0.1 0.1\n" + TABLE, "line 1: .* is not a number"),
        ("m,x,y,z,vx,vy,vz,r\n" + lines(ROWS, ",", "", ",9\n")[:-5], "line 4: .*cut off"),
        (lines(np.random.default_rng(0).random((3, 7)), exact=True)[:-9], "seems cut off"),
        ("2e30 0 0 0 0 0 0 7e8\n6e24 1.5e11 0 0 0 3e4 0 6e6\n", "not clearly of ids"),
        ("9 3 0 " + "99999999*1 " * 9, "repeats over"),
        (
            "# the positions, velocities and masses\n" + TABLE,
            "line 1: .*position, velocity, mass, in",
        ),
        ("# 1-3: position\n# 4-6: velocity\n# 7: mass\n" + TABLE, "line 3: .*in that order"),
        ("# position_au velocity_kms GM\n" + TABLE, "in that order"),
        (
            "n,m,x,y,z,vx,vy,vz\n" + lines(ROWS, ",", "a,") + "Total,1,2,3,4,5,6,7\n",
            "line 5: .*sum up",
        ),
        (TABLE + "the end\n", "line 4: 'the' is not a number"),
        ("x y z vx vy vz w\n" + TABLE, "line 1: no column is named mass"),
        ("a b c d e f g\n" + TABLE, "line 1: this may name the columns.*format"),
        ("# m a e inc Omega omega M\n" + TABLE, "line 1: this may name the columns"),
        (
            "# mass,axis,ecc,tilt,node,peri,anomaly\n# run 5\n" + lines(ROWS, ","),
            "line 1: this may",
        ),
        (
            "Run 5\n3 stars\n1 kind\n0 10 box\n\nStars\n" + TABLE,
            "line 2: .*another program's header",
        ),
        (LAMMPS + "Atoms # full\n\n1 1 1 1.0 2.5 3.5 4.5\n", "is a LAMMPS data file"),
        ("ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n3\n" + TABLE, "is a LAMMPS dump"),
        (
            '1\nLattice="1 0 0 0 1 0 0 0 1" Properties=species:S:1:pos:R:3\nH 0 0 0\n',
            "extended XYZ",
        ),
        ("1\nwater\nO 0.0 0.5 1.0\n", "is an XYZ file"),
        (
            'char History[9] "mkplummer"\nset SnapShot\n  int Nobj 3\n' + TABLE,
            "NEMO's text listing",
        ),
        (lines(ROWS, ",").replace("1000", '"1,250.5"'), "line 2: .*groups thousands"),
        ("```csv\n" + lines(ROWS, ",") + "```\n", "line 5: this is a Markdown fence"),
        (lines(ROWS, before="1 "), "format 'nbabel' if it is, or 'table'"),
        ("1\t1,000\t0\t0\t0\t0\t0\n", "may group thousands"),
        (lines(ROWS, ";").replace("0.5", "0,5"), "has a point, but other numbers"),
        (lines(ROWS[:, :6]), "no known format"),
        ("\n", "holds no numbers"),
        (b"\x1f\x8b\0\0", "not a text file"),
        (b"PK\3\4", "cut off or damaged"),
    ],
)
def test_a_fault_is_named_with_its_line(reading, text, cause):
    with pytest.raises(ValueError, match=cause):
        reading(text)


def test_prose_is_no_list_of_columns_where_the_numbers_say_so(reading):
    bodies = reading("# Positions in AU, velocities in km/s, masses in Msun\n1 2 3 4 5 6 -7\n")
    assert bodies.mass.tolist() == [1]


@pytest.mark.parametrize(
    "comment",
    [
        "Units: r [pc], v [km/s], m [Msun]",
        "code units: position velocity mass",
        "x in kpc, v in km/s, m in Msun",
        "centre of mass position and velocity removed",
        "generated by mkplummer v 2 (x86_64), m=1/N",
    ],
)
def test_an_innocent_comment_names_no_columns(reading, comment):
    assert reading(f"# {comment}\n1 0 0 0 0 0 0\n2 5 0 0 0 2.7 0.1\n").mass.tolist() == [1, 2]


def test_odd_names_of_files_and_bodies_and_empty_edge_columns(tmp_path):
    (path := tmp_path / "plain.xz").write_text(TABLE * 3000)
    assert len(read(path)) == 9000
    path.write_text("n,m,x,y,z,vx,vy,vz\na,1,0,0,0,0,0,0\nMean Sun,2,0,0,0,0,0,0\n")
    assert read(path).mass.tolist() == [1, 2]
    path.write_text(",1,2,3,4,5,6,7,\n" * 2)
    assert read(path, columns="_ x y z vx vy vz m _").mass.tolist() == [7, 7]
    path.write_text("0,1,2,3,4,5,6\n1,2,3,4,5,6,7\n")
    with pytest.raises(ValueError, match="line 1: this row may number the columns"):
        read(path, columns="x y z vx vy vz m")


def test_a_title_may_start_as_starlabs_and_quotes_may_part_cells(reading):
    assert reading("(Particle data)\n1 0 0 0 0 0 0\n").mass.tolist() == [1]
    assert reading('name m x y z vx vy vz\n"a b"2 0 0 0 0 0 0\n').mass.tolist() == [2]


def test_fortran_may_repeat_a_mass(reading):
    assert reading("100 3 0\n100*0.01\n600*0.5\n").mass.tolist() == [0.01] * 100


def test_a_table_may_start_as_stoa_does(reading):
    assert len(reading("1 3 0 0 0 0 0\n1 4 0 0 0 0 0\n")) == 2


def test_a_named_format_settles_what_is_ambiguous(reading):
    text = wrapped([2, 3, 0, 1, 1] + [0.5] * 12 + [1, 3, 0, 1] + [2] * 7, 7)
    with pytest.raises(ValueError, match=r"both as 'table' and as 'stoa'; give the format"):
        reading(text)
    assert [len(reading(text, format)) for format in ("table", "stoa")] == [4, 2]
    assert reading("a b c d e f g\n" + TABLE, "table").mass.tolist() == [0.5, 0.25, 0]
    with pytest.raises(ValueError, match="format must be one of"):
        reading(TABLE, "gadget")


def test_an_archive_that_claims_too_much_or_holds_objects_is_refused(reading):
    for header, cause in [((10**12,), "claims the shape"), ((0,), "pickle")]:
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr(
                "mass.npy", npy_header(header, np.dtype(float if header[0] else object))
            )
        with pytest.raises(ValueError, match=cause):
            reading(data.getvalue())


@pytest.mark.parametrize("between", [" ", ",", ";"])
@pytest.mark.parametrize("above", ["", "m x y z vx vy vz a b\n", "one two three\n"])
def test_columns_overrule_the_file(tmp_path, between, above):
    (path := tmp_path / "t").write_text(
        above + lines(SHUFFLED, between, f"7{between}", f"{between}a\n")
    )
    for columns in ("_ x y z m vz vy vx _", ["_", "X", "Y", "Z", "Mass", "vz", "vy", "vx", "_"]):
        bodies = read(path, columns=columns)
        assert (
            np.column_stack([bodies.mass, bodies.position, bodies.velocity]).tolist()
            == ROWS.tolist()
        )
    for columns, cause in [
        ("x y z m vz vy vx", "has 9 values, but columns names 7"),
        ("_ _ _ x y z m vz vy vx", "has 9 values, but columns names 10"),
        ("id x y z m vz vy vx _", "not 'id'"),
        ("_ x y z _ vz vy vx _", "name mass once, not 0 times"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(path, columns=columns)


@pytest.mark.parametrize(
    "name", ["table", "commas", "named", "labels", "Fortran", "spreadsheet", "title"]
)
def test_a_long_file_reads_as_a_short_one(reading, name):
    *above, a, b, c = TEXTS[name].removesuffix(";;;\n").splitlines(keepends=True)
    text = "".join(above + [a, b, "\n", c] * 1500)
    assert reading(text).mass.tolist() == ROWS[:, 0].tolist() * 1500
    with pytest.raises(ValueError, match=f"line {len(above) + 6001}: the mass -0.25 is negative"):
        reading(text + b.replace("0.25", "-0.25").replace("0,25", "-0,25"))
