"""Draw the README's chart: `python -m benchmarks.chart gpu.json cpu.json docs/speed.svg`."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The suite, its column of ratios, and the panel's title.
_PANELS = (
    ("fp16", "÷ compile", "H100, fp16: time ÷ torch.compile's under a CUDA graph"),
    ("cpu", "÷ onnxruntime", "Two CPU cores, fp32: time ÷ ONNX Runtime's"),
)
_FASTER, _SLOWER = "#2a78b5", "#d9822b"


def draw(records: list[Path], target: Path) -> None:
    suites = {
        name: suite for path in records for name, suite in json.loads(path.read_text())["suites"].items()
    }
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (suite, column, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        ratios = {label: row["columns"][column] for label, row in suites[suite]["rows"].items()}
        colours = [_FASTER if ratio <= 1 else _SLOWER for ratio in ratios.values()]
        axes.bar_label(
            axes.barh(list(ratios), list(ratios.values()), color=colours),
            fmt="%.2f",
            label_type="center",
            color="white",
        )
        axes.axvline(1, color="#444444", linewidth=1)
        axes.invert_yaxis()
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("shorter is faster")
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "clinfer"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw([*map(Path, sys.argv[1:-1])], Path(sys.argv[-1]))
