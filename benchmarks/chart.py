"""Draw docs/packing.png from the two tables of packing in docs/performance.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(last_column):
    """The rows of the table whose last column has this name, each as a dict."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if line.endswith(f"| {last_column} |"))
    rows = [
        [cell.strip() for cell in line[1:-1].split("|")]
        for line in lines[start : lines.index("", start)]
    ]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:] if row[2]]


def bars(axes, title, names, ratios):
    axes.bar_label(axes.barh(names, ratios), fmt="%.1f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlim=(0, 1.12 * max(ratios)))
    axes.invert_yaxis()


if __name__ == "__main__":
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    cpu = [row for row in table("fastest peer / Dunnage") if row["direction"] == "pack"]
    ratios = [float(row["fastest peer / Dunnage"]) for row in cpu]
    bars(left, "one CPU thread: times the fastest peer", [row["case"] for row in cpu], ratios)
    gpu = table("of copy rate")
    ratios = [float(row["fastest peer / Dunnage"]) for row in gpu]
    bars(right, "H100: times the fastest peer", [row["case"] for row in gpu], ratios)
    figure.savefig(DOCS / "packing.png", dpi=90)
