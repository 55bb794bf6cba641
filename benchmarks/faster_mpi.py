"""Run a benchmark once for each MPI, and keep for each case the run that flatters Dunnage least.

Usage: python benchmarks/faster_mpi.py SCRIPT PYTHON_WITH_ONE_MPI PYTHON_WITH_ANOTHER
"""

import statistics
import subprocess
import sys

from timing import cell


def cells_of(line):
    return [text.strip() for text in line.strip().strip("|").split("|")]


def number(text):
    return float(text.replace(",", "")) if text else float("inf")


def main(script, *pythons):
    runs = [subprocess.check_output([python, script], text=True).splitlines() for python in pythons]
    ratios, kept = [], []
    for lines in zip(*runs, strict=True):
        if not lines[0].startswith("| "):
            print(*dict.fromkeys(lines), sep="\n")
            continue
        rows = [cells_of(line) for line in lines]
        row = rows[0]
        if "Dunnage" in row:
            ratios, kept = [n for n, name in enumerate(row) if "/" in name], []
        elif row[0] == "geometric mean":
            for n in (n for n in ratios if row[n]):
                alike = [number(r[n]) for r in kept if r[n] and row[1] in ("", r[1])]
                row[n] = cell(statistics.geometric_mean(alike))
        else:
            row = list(min(rows, key=lambda r: number(r[ratios[0]])))
            for n in ratios:
                row[n] = min((r[n] for r in rows), key=number)
            kept.append(row)
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main(*sys.argv[1:])
