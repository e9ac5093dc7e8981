"""Runs random graphs until the time is up, and prints the shortest start of each that fails.

python -m tests.compiler.ops.fuzz --minutes 10
oclgrind --data-races --uniform-writes --log build/oclgrind.log python -m tests.compiler.ops.fuzz --minutes 10
"""

import argparse
import itertools
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import clinfer
from benchmarks.conformance import open_device
from clinfer.child import Isolated
from clinfer.device.context import open_context
from clinfer.device.records import RECORDS
from tests.compiler.ops.judge import Judge, UnjudgedError
from tests.compiler.ops.random_graphs import RUNS, STEPS, RandomGraph

_FAMILIES = {"own": None, "portable": "generic-gpu"}


def precision_of(seed):
    return "fp16" if seed % 3 == 2 else "fp32"


def complaint_about(made, device, precision="fp32"):
    """The first thing that is wrong in its runs, which share a session, or None."""
    judge, session = Judge(made.model, precision), None
    for run in range(len(RUNS)):
        feeds = made.feeds(run)
        try:
            expected = judge.expect(feeds)
        except UnjudgedError:
            continue
        try:
            session = session or clinfer.InferenceSession(
                made.model, device=device, precision=precision, fallback="error"
            )
            results = session.run(None, feeds)
        except clinfer.ClinferError as error:
            return f"run {run} is refused: {error}"
        for wanted, result in zip(expected, results, strict=True):
            if complaint := wanted.complaint(result):
                return f"run {run}: {complaint}"
    return None


def try_seed(seed, steps, device, record, precision):
    log = Path(os.environ.get("OCLGRIND_LOG", os.devnull))  # Oclgrind tells of what it finds nowhere else
    opened = open_device(device, record)
    open_context(opened)  # a process's first context starts the log afresh
    known = log.stat().st_size
    complaint = complaint_about(RandomGraph(seed, steps), opened, precision)
    return log.read_bytes()[known:][:600].decode(errors="replace").strip() or complaint


def _attempt(child, seconds, *case):
    try:
        return child.call(try_seed, *case, seconds=seconds)
    except clinfer.ClinferError as error:
        return str(error)


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=0, help="by default, one graph is run")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--steps", type=int, default=STEPS, help="the length of a graph")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--family",
        choices=[*_FAMILIES, *RECORDS],
        help="the device's own kernels, the portable GPU ones or a record's; by default the first two",
    )
    parser.add_argument(
        "--precision", choices=["fp32", "fp16"], help="by default fp16 for a third of the seeds"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds after which a graph counts as hung"
    )
    return parser.parse_args()


def main():
    asked, failed = _arguments(), []
    platform = open_device(asked.device, None).platform
    deadline = time.monotonic() + 60 * asked.minutes
    with tempfile.TemporaryDirectory(prefix="clinfer-fuzz-") as cache, Isolated() as child:
        os.environ["CLINFER_CACHE_DIR"] = cache  # these kernels would crowd out the user's
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the child imports this file
        for seed in itertools.count(asked.seed):
            family = asked.family or list(_FAMILIES)[seed % 2]
            precision = asked.precision or precision_of(seed)
            setting = asked.device, _FAMILIES.get(family, family), precision
            if complaint := _attempt(child, asked.timeout, seed, asked.steps, *setting):
                failed.append(seed)
                shorter = (
                    (steps, _attempt(child, asked.timeout, seed, steps, *setting))
                    for steps in range(1, asked.steps)
                )
                steps, complaint = next((pair for pair in shorter if pair[1]), (asked.steps, complaint))
                print(f"--seed {seed} --steps {steps} --family {family} --precision {precision}")
                print(
                    textwrap.indent(f"{complaint}\n{RandomGraph(seed, steps).describe()}", "    "), flush=True
                )
            if time.monotonic() >= deadline:
                break
    print(f"Seeds {asked.seed} to {seed} on {platform}: {len(failed)} failed", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    from tests.compiler.ops import fuzz  # the child finds a function by its module's name

    fuzz.main()
