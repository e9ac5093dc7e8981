"""Time clinfer beside its peers, check its outputs in the same run, and print the tables."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import catalog
from benchmarks.contenders import Settings
from benchmarks.files import default_folder
from benchmarks.harness import Harness
from benchmarks.suites import SUITES, Choice
from benchmarks.tables import Results, Row, Table, is_sound, judge, number, render

_PEERS = (
    "onnxruntime",
    "litert",
    "openvino",
    "webgpu",
    "tinygrad",
    "eager",
    "cuda-graph",
    "compile",
    "cublas",
    "copy",
)
_PACKAGES = (
    "pyopencl",
    "onnxruntime",
    "onnxruntime-ep-webgpu",
    "ai-edge-litert",
    "openvino",
    "tinygrad",
    "torch",
)
_GROUPS = {"held-out": catalog.HELD_OUT, "headline": catalog.HEADLINE}
_MANY_CORES = 8  # from here on, everything is prepared at once; below, a row at a time, to spare memory


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    listing = "\n".join(f"  {name:18} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}\n\nmodels: {', '.join([*catalog.MODELS, *_GROUPS])}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=list(SUITES), metavar="SUITE")
    add("--device", default="auto", help="as InferenceSession's")
    add("--models", nargs="+", choices=[*catalog.MODELS, *_GROUPS], default=[], metavar="MODEL")
    add("--batches", nargs="+", type=int, default=[], metavar="SIZE")
    add(
        "--length",
        type=int,
        default=0,
        help="tokens, image side, product size or rows, in place of the usual",
    )
    add("--peers", nargs="+", choices=[*_PEERS, "none"], default=_PEERS, help="default: each suite's own")
    add(
        "--against",
        type=os.path.abspath,
        metavar="SRC",
        help="another checkout's src, for `versions` and `start`",
    )
    add("--portable", action="store_true", help="`versions` compares the portable GPU kernels alone")
    add("--exporter", choices=["dynamo", "script"], default="dynamo", help="which of PyTorch's two")
    add("--folder", type=Path, default=default_folder(), help="of models")
    add("--offline", action="store_true", help="give models that aren't in the folder seeded random weights")
    add("--export-only", action="store_true", help="make the suites' model files, and time nothing")
    add(
        "--jobs",
        type=int,
        default=cores + 4 if cores >= _MANY_CORES else 1,
        help="exports and compiles at once",
    )
    add("--timeout", type=float, default=600, help="seconds to prepare; what isn't ready by then is left out")
    add("--rounds", type=int, default=3, help="turns for each contender")
    add("--seconds", type=float, help="of a turn (default: 0.5 on a CPU, 0.06 on a GPU)")
    add("--torch-device", default="cuda", help="'cpu' tries the GPU suites' logic without CUDA")
    add("--json", type=Path, metavar="FILE", help="all figures, rewritten after each row")
    arguments = parser.parse_args()
    if "versions" in arguments.suites and not Path(arguments.against or "", "clinfer").is_dir():
        parser.error("`versions` needs --against, a folder that holds the package clinfer")
    return arguments


def describe_machine(device_name: str) -> dict[str, Any]:
    import clinfer
    from clinfer.compiler.tuning import results
    from clinfer.engine.trial.run import after_trial

    try:
        device = after_trial(device_name)  # the workers find its verdict in the cache
    except clinfer.ClinferError as error:
        sys.exit(str(error))
    installed = {package.name.replace("_", "-"): package for package in importlib.metadata.distributions()}
    versions = {name: installed[name].version for name in _PACKAGES if name in installed}
    return {
        **{key: getattr(device, key) for key in ("name", "kind", "platform", "driver")},
        "cores": len(os.sched_getaffinity(0)),
        "kernels": "tuned" if results.load(device) else "untuned",
        "load": os.getloadavg()[0],
        "versions": {"clinfer": clinfer.__version__, "python": platform.python_version(), **versions},
    }


def plan_tables(arguments: argparse.Namespace, machine: dict[str, Any]) -> dict[str, Table]:
    models = [model for name in arguments.models for model in _GROUPS.get(name, [name])]
    choice = Choice(
        models,
        arguments.batches,
        arguments.exporter,
        arguments.length,
        machine.get("platform", ""),
        machine.get("kind", ""),
        arguments.against or "",
        arguments.portable,
    )
    left_out = set(_PEERS) - set(arguments.peers)
    tables = {name: SUITES[name](choice) for name in arguments.suites}
    for table in tables.values():
        table.rows[:] = [
            Row(
                row.label,
                {
                    name: one
                    for name, one in row.contenders.items()
                    if one.engine.removesuffix("-default") not in left_out
                },
            )
            for row in table.rows
        ]
    return tables


def measure_tables(
    tables: dict[str, Table], harness: Harness, arguments: argparse.Namespace, machine: dict[str, Any]
) -> bool:
    """Print each table as it is finished. Returns whether all of clinfer's outputs were right."""
    seconds = arguments.seconds or (0.5 if machine["kind"] == "cpu" else 0.06)
    report: dict[str, Any] = {"version": 1, "machine": machine, "suites": {}}
    at_once = arguments.jobs >= _MANY_CORES
    if at_once:
        harness.prepare(
            one for table in tables.values() for row in table.rows for one in row.contenders.values()
        )
    all_right = True
    for name, table in tables.items():
        measured: dict[str, Results] = {}
        for row in table.rows:
            if not at_once:
                harness.close()
                harness.prepare(row.contenders.values())
            results = measured[row.label] = harness.measure(row.contenders, arguments.rounds, seconds)
            all_right &= is_sound(table, row.label, results)
            _log(row, results)
            report["suites"][name] = _as_json(table, measured)
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1))
        print(render(table, measured), flush=True)
    return all_right


def _log(row: Row, results: Results) -> None:
    times = ", ".join(f"{name} {number(result.ms)}" for name, result in results.items())
    print(f"{row.label}, ms: {times}", file=sys.stderr)
    for name, result in results.items():
        if result.failure:
            print(f"{name} failed: {result.failure[-1500:]}", file=sys.stderr)


def _as_json(table: Table, measured: dict[str, Results]) -> dict[str, Any]:
    rows = {
        label: {
            "columns": {name: column(results) for name, column in table.columns.items()},
            "contenders": {name: dataclasses.asdict(result) for name, result in results.items()},
        }
        for label, results in measured.items()
    }
    verdicts = [dataclasses.asdict(verdict) for verdict in judge(table, measured)]
    return {"title": table.title, "rows": rows, "targets": verdicts}


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="clinfer-benchmarks-", ignore_cleanup_errors=True) as scratch:
        folder = arguments.folder.absolute()
        settings = Settings(
            folder, Path(scratch), arguments.device, arguments.torch_device, arguments.offline
        )
        harness = Harness(settings, arguments.jobs, arguments.timeout)
        try:
            if arguments.export_only:
                rows = [row for table in plan_tables(arguments, {}).values() for row in table.rows]
                print(
                    *harness.make_files(one.case for row in rows for one in row.contenders.values()), sep="\n"
                )
                return 0
            machine = describe_machine(arguments.device)
            versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
            print(
                "{name} ({platform}, driver {driver}), {kernels}; {cores} host cores, load {load:.1f}".format(
                    **machine
                ),
                f"{versions}\n",
                sep="\n",
                flush=True,
            )
            return 0 if measure_tables(plan_tables(arguments, machine), harness, arguments, machine) else 1
        finally:
            harness.close()


if __name__ == "__main__":
    sys.exit(main())
