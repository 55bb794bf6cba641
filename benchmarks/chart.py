"""Draw docs/speed.png from the table of whole programs in docs/performance.md."""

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
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


def bars(axes, title, names, ratios):
    axes.bar_label(axes.barh(names, ratios), fmt="%.1f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlim=(0, 1.12 * max(ratios)))


if __name__ == "__main__":
    figure = Figure((9, 2.3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    programs = table("16² cells: NumPy")[:-1]
    names = [row["program, 2048² cells"].partition(",")[0] for row in programs]
    for axes, peer, title in (left, "NumPy", "one thread"), (right, "CuPy", "an H200"):
        bars(axes, f"{title}: times {peer}'s speed", names, [float(row[peer]) for row in programs])
    left.invert_yaxis()
    figure.savefig(DOCS / "speed.png", dpi=90)
