"""Run ripples.py under NumPy, and then with its import changed. Compare the answers and the
times."""

import sys
import time
from pathlib import Path

import numpy

import dunnage as dn
import dunnage.numpy

SOLVER = Path(__file__).with_name("ripples.py")


def run(title, source):
    print(f"\n{title}")
    names, start = {"__name__": "__main__"}, time.perf_counter()
    exec(compile(source, SOLVER, "exec"), names)
    dunnage.numpy.synchronize()
    seconds = time.perf_counter() - start
    return seconds, [dn.asarray(names[name], "cpu") for name in ("height", "u", "v")]


def devices():
    yield "cpu", f"{dn.get_num_threads()} thread(s)"
    try:
        dn.empty(1, "u1", "cuda:0")
    except dn.DeviceError as error:
        print(f"\nNot on a GPU: {error}")
    else:
        yield "cuda:0", "cuda:0"


plain = SOLVER.read_text()
changed = plain.replace("import numpy as np", "import dunnage.numpy as np")
baseline, expected = run("import numpy as np", plain)
print(f"{baseline:.2f} s")
for device, name in devices():
    dunnage.numpy.configure(device)
    for note in ("with its compiling", "once more"):
        seconds, fields = run(f"import dunnage.numpy as np, on {name}, {note}", changed)
        if not all(map(numpy.array_equal, fields, expected)):
            sys.exit("The answers differ!")
        print(f"{seconds:.2f} s, {baseline / seconds:.1f} times as fast, and every bit is the same")
