"""NPBench's kernels under NumPy and under `dunnage.numpy`, with only the import changed.

python benchmarks/npbench.py path/to/npbench [--size M] [--device cuda:0] [names]
"""

import argparse
import copy
import json
import re
import statistics
import time
import warnings
from pathlib import Path

import numpy

import dunnage as dn
import dunnage.numpy as dnp


def loaded(path, np):
    names, source = {}, path.read_text()
    exec(re.sub(r"(import|from) numpy\b", rf"\1 {np.__name__}", source), names)
    return names


def prepared(info, np):
    """What runs the kernel once on fresh inputs, and gives its seconds and its results."""
    folder = options.checkout / "npbench/benchmarks" / info["relative_path"]
    values = dict(info["parameters"][options.size])
    numpy.random.seed(0)
    if start := info.get("init"):
        function = loaded(folder / f"{info['module_name']}.py", np)[start["func_name"]]
        made = function(*map(values.get, start["input_args"]))
        values.update(
            zip(start["output_args"], made if type(made) is tuple else [made], strict=True)
        )
    kernel = loaded(folder / f"{info['module_name']}_numpy.py", np)[info["func_name"]]

    def run():
        given = {name: copy.copy(values[name]) for name in info["input_args"]}
        dnp.synchronize()
        begun = time.perf_counter()
        result = kernel(*given.values())
        dnp.synchronize()
        seconds = time.perf_counter() - begun
        results = [
            *(result if type(result) is tuple else [result]),
            *map(given.get, info["array_args"]),
        ]
        return seconds, [each for each in results if each is not None]

    return run


def error(ours, theirs):
    ours, theirs = numpy.asarray(ours), numpy.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if numpy.array_equal(ours, theirs, equal_nan=True):
        return 0.0
    known = numpy.isfinite(theirs)
    assert (numpy.isfinite(ours) == known).all()
    ours, theirs = ours[known].astype(complex), theirs[known].astype(complex)
    return numpy.linalg.norm(ours - theirs) / numpy.linalg.norm(theirs)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkout", type=Path)
parser.add_argument("names", nargs="*")
parser.add_argument("--size", default="M")
parser.add_argument("--device", default="cpu")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--repeats", type=int, default=3, help="with 0, only check the results")
options = parser.parse_intermixed_args()
dn.set_num_threads(options.threads)
dnp.configure(options.device)
warnings.simplefilter("ignore")

ratios, wrong = {}, []
print(f"{'kernel':28}{'NumPy, ms':>12}{'first run':>12}{'later':>12}{'speed':>8}{'error':>10}")
for path in sorted(options.checkout.glob("bench_info/*.json")):
    if options.names and path.stem not in options.names:
        continue
    info = json.loads(path.read_text())["benchmark"]
    runs = [prepared(info, np) for np in (numpy, dnp)]
    (theirs, expected), (first, results) = (run() for run in runs)
    worst = max(error(*pair) for pair in zip(results, expected, strict=True))
    wrong += [path.stem] * (not worst <= info.get("norm_error", 1e-5))
    del results, expected
    repeats = min(options.repeats, 1) if theirs > 0.5 else options.repeats
    times = [[run()[0] for run in runs] for _ in range(repeats)] or [[theirs, first]]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    ratios[path.stem] = theirs / ours
    figures = "".join(f"{seconds * 1e3:12,.1f}" for seconds in (theirs, first, ours))
    print(f"{path.stem:28}{figures}{theirs / ours:8.2f}{worst:10.0e}", flush=True)
print(f"Geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}")
print(f"Slowest: {min(ratios, key=ratios.get)}. Wrong: {', '.join(wrong) or 'none'}.")
raise SystemExit(bool(wrong))
