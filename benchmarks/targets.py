"""Every program of many models through AMD's and Intel's own compilers. Nothing is run or timed.

With --step compile it needs only the saved sources, the compilers, and Python's standard library.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import target_rules as rules
from benchmarks.target_rules import Listing
from clinfer.errors import ClinferError
from clinfer.progress import build_progress
from clinfer.tools.source_folders import OPTIONS_FILE
from clinfer.tools.vendor_compilers import ARCHITECTURES, compile_for, compiler_for
from clinfer.tools.vendor_reports import Report

GROUPS = {
    "main": ("resnet50", "mobilenetv2", "bert", "vit", "minilm", "yolo", "smollm2", "camera"),
    "further": (
        *("convnext", "efficientnet", "distilbert", "detr", "clip-text", "clip-image", "swin", "unet"),
        *("whisper-encoder", "lstm"),
    ),
    "quantised": ("resnet50-qdq", "mobilenetv2-qdq", "minilm-int8"),
    "decoders": ("smollm2-steps", "smollm2-q4-steps"),
    "many": ("densenet", "ocr-det", "ocr-rec", "piper"),  # hundreds of programs each
}


def parse_arguments(given: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "clinfer-benchmarks"
    names, add = [*GROUPS, *itertools.chain(*GROUPS.values())], parser.add_argument
    add(
        "--models",
        nargs="+",
        choices=names,
        default=["main", "further", "decoders"],
        metavar="MODEL",
        help=", ".join(names),
    )
    add("--targets", nargs="+", choices=ARCHITECTURES, default=[*ARCHITECTURES], metavar="TARGET")
    add("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    add("--batch", type=int, default=0, help="in place of each model's usual one")
    add("--open", action="store_true", help="export the models with open batch and sequence sizes")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="plans and compiles at once")
    add("--step", choices=["export", "save", "compile"], help="stop after one of the first two, or skip both")
    add("--sources", type=Path, metavar="FOLDER", help="where the programs are saved, or were")
    add("--folder", type=Path, default=os.environ.get("CLINFER_BENCHMARK_MODELS", cache), help="of models")
    add("--offline", action="store_true", help="give models that aren't in the folder seeded random weights")
    add("--json", type=Path, metavar="FILE", help="the figures of every program")
    arguments = parser.parse_args(given)
    if arguments.step in ("save", "compile") and not arguments.sources:
        parser.error(f"--step {arguments.step} needs --sources")
    if arguments.jobs < 1 or arguments.batch < 0:
        parser.error("--jobs and --batch must be positive")
    arguments.models = [
        *dict.fromkeys(model for name in arguments.models for model in GROUPS.get(name, [name]))
    ]
    return arguments


def save(listings: list[Listing], arguments: argparse.Namespace, root: Path) -> None:
    """A plan that fails leaves no list of kernels, which is later a miss."""
    from benchmarks import target_sources

    how = arguments.batch, arguments.open, arguments.folder, arguments.offline
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        models = [model for model in arguments.models if model != "camera"]
        exports = {model: pool.submit(target_sources.export, model, *how) for model in models}
        paths = {model: future.result() for model, future in exports.items()}
        if arguments.step == "export":
            print(*paths.values(), sep="\n")
            return
        for listing in listings:
            listing.file(root).unlink(missing_ok=True)
        plans = [
            pool.submit(target_sources.save_camera, listing, root)
            if listing.model == "camera"
            else pool.submit(target_sources.save_model, listing, arguments.batch, paths[listing.model], root)
            for listing in listings
        ]
        for listing, future in zip(listings, plans, strict=True):
            error = future.exception()
            print(f"{_label(listing)}: {repr(error)[:300] if error else 'saved'}", file=sys.stderr)


def judge(listings: list[Listing], root: Path, jobs: int) -> list[dict[str, Any]]:
    saved = {listing: listing.read(root) for listing in listings if listing.file(root).exists()}
    options = {listing: (listing.folder(root) / OPTIONS_FILE).read_text().strip() for listing in saved}
    work = {
        (listing.target, item.source, options[listing]): None for listing in saved for item in saved[listing]
    }
    reports: dict[tuple[str, str, str], Report] = {}
    with ThreadPoolExecutor(jobs) as pool, build_progress("Compiling") as progress:
        for job, report in zip(work, pool.map(lambda job: compile_for(*job), work), strict=True):
            reports[job] = report
            progress(len(reports), len(work))
    results = []
    for listing in listings:
        kernels, target = saved.get(listing, []), listing.target
        own = {kernel.source: reports[target, kernel.source, options[listing]] for kernel in kernels}
        first = {kernel.source: kernel for kernel in reversed(kernels)}
        on_unit = rules.wants_unit(target, listing.precision)
        missed = rules.misses(kernels, own, target, listing.precision) if kernels else ["no plan was saved"]
        results.append(
            asdict(listing)
            | {
                "programs": [
                    {"choice": first[source].choice, "kind": first[source].kind, **asdict(report)}
                    for source, report in own.items()
                ],
                "on_unit": rules.share_on_unit(kernels, own) if on_unit else None,
                "not_weighed": on_unit * sum(item.kind != "other" and item.flops is None for item in kernels),
                "misses": missed,
            }
        )
    return results


def render(results: list[dict[str, Any]]) -> str:
    lines = [
        "| target | compiled as | programs | errors | spill | products' lanes | fewest waves "
        "| multiply-adds, least | on the matrix unit, least | misses |",
        "|---|---|" + "--:|" * 8,
    ]
    for target in dict.fromkeys(result["target"] for result in results):
        own = [result for result in results if result["target"] == target]
        programs = [program for result in own for program in result["programs"]]
        products = [item for item in programs if item["kind"] == "product" and not item["error"]]
        plain = [item for item in products if not item["matrix_instructions"]]
        cells = [
            f"`{target}`",
            ARCHITECTURES[target],
            f"{len(programs):,}",
            sum(bool(item["error"]) for item in programs),
            sum(item["spilled_bytes"] > 0 for item in programs),
            ", ".join(map(str, sorted({item["lanes"] for item in products}))) or "–",
            _least(plain, "waves", "d"),
            _least(plain, "multiply_add_share", ".1%"),
            _least(own, "on_unit", ".1%"),
            sum(len(result["misses"]) for result in own),
        ]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    lines.append("")
    if unweighed := dict.fromkeys(result["model"] for result in results if result["not_weighed"]):
        lines.append(
            f"Products whose sizes depend on data are in no share: some of {', '.join(unweighed)}.\n"
        )
    for result in results:
        listing = Listing(result["model"], result["target"], result["precision"])
        lines += [f"- MISSED {_label(listing)}: {miss}" for miss in result["misses"]]
    return "\n".join(lines)


def _least(items: list[dict[str, Any]], key: str, form: str) -> str:
    values = [item[key] for item in items if item[key] is not None]
    return format(min(values), form) if values else "–"


def _label(listing: Listing) -> str:
    return f"{listing.model}, {listing.target}, {listing.precision}"


def main(given: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(given)
    cases = itertools.product(arguments.models, arguments.targets, arguments.precisions)
    listings, compiles = [Listing(*case) for case in cases], arguments.step in (None, "compile")
    try:
        compilers = {target: compiler_for(target).version for target in arguments.targets if compiles}
    except ClinferError as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory(prefix="clinfer-targets-") as scratch:
        root = arguments.sources or Path(scratch)
        if arguments.step != "compile":
            save(listings, arguments, root)
        if not compiles:
            return int(arguments.step == "save" and not all(item.file(root).exists() for item in listings))
        results = judge(listings, root, arguments.jobs)
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "compilers": compilers, "plans": results}))
    print(*dict.fromkeys(compilers.values()), "", render(results), sep="\n")
    return int(any(result["misses"] for result in results))


if __name__ == "__main__":
    from clinfer import progress as shown

    shown.show_without_terminal = True
    sys.exit(main())
