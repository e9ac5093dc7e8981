"""Profiles each example, applies the advice, and sets the measured speed-up beside the prediction.

    python examples/porting/run.py [io_bound] [interpreter_bound] [compute_bound]

Needs the extras assess and onnxruntime, Cython and a C compiler. Exits with 1 if a verdict is not the one
that the example applies, if the answers change, or if a speed-up is neither within 25% nor within the
stated range.
"""

import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from clinfer.assess.profile import profile_program

APPLIED = {"io_bound": "fix-io", "interpreter_bound": "cython", "compute_bound": "offload"}
ROUNDS = 3


def run(script):
    """Each script prints the seconds that its work took, and a checksum of its answers."""
    printed = subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds, checksum = map(float, printed.split())
    return seconds, checksum


def try_example(name, folder):
    shutil.copytree(Path(__file__).with_name(name), folder, dirs_exist_ok=True)
    device = "auto" if APPLIED[name] == "offload" else None
    profile = profile_program([str(folder / "before.py")], device=device, stdout_to_stderr=True)
    print(f"{name}: {profile.verdict}. {profile.reason}", *profile.notes, sep="\n  ")
    if profile.verdict != APPLIED[name] or (device and not profile.offload):
        return False
    predicted = profile.offload.speedup if device else profile.predictions[profile.verdict]
    for source in folder.glob("*.pyx"):
        print("  compiling", ", ".join(spot.function for spot in profile.compile))
        build = [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", source.name]
        subprocess.run(build, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    rounds = [(run(folder / "before.py"), run(folder / "after.py")) for _ in range(ROUNDS)]
    same_answers = all(math.isclose(before[1], after[1], rel_tol=1e-4) for before, after in rounds)
    measured = statistics.median(before[0] / after[0] for before, after in rounds)
    miss = predicted.expected / measured - 1
    print(
        f"  predicted {predicted.expected:.2f}x ({predicted.low:.2f} to {predicted.high:.2f}),",
        f"measured {measured:.2f}x: off by {miss:+.0%};",
        "same answers" if same_answers else "THE ANSWERS DIFFER",
        f"on {profile.offload.device.name}" if device else "",
    )
    return same_answers and (abs(miss) <= 0.25 or predicted.low <= measured <= predicted.high)


def main():
    names = sys.argv[1:] or list(APPLIED)
    if unknown := set(names) - set(APPLIED):
        sys.exit(f"There is no example {', '.join(unknown)}. Choose from {', '.join(APPLIED)}.")
    held = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            held.append(try_example(name, Path(folder)))
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
