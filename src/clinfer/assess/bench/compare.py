"""Lays records side by side, and says which can't be set against each other."""

from collections.abc import Sequence
from pathlib import Path

from clinfer.assess.bench.criteria import describe_load, describe_noise
from clinfer.assess.bench.record import Record, read_record
from clinfer.errors import ClinferError


def compare(paths: Sequence[str | Path]) -> Record:
    """Each record is judged against the first."""
    if len(paths) < 2:
        raise ClinferError("Give at least two records to compare.")
    records = [read_record(path) for path in paths]
    names = [Path(path).stem for path in paths]
    entries = [
        {
            "label": name if names.count(name) == 1 else str(path),
            "not_comparable": _differences(records[0], record),
            "caveats": _caveats(records[0], record),
            "record": record,
        }
        for path, name, record in zip(paths, names, records, strict=True)
    ]
    comparable = not any(entry["not_comparable"] for entry in entries)
    return {"format": "clinfer-comparison", "version": 1, "comparable": comparable, "records": entries}


def _differences(first: Record, other: Record) -> list[str]:
    found = []
    if other["model"]["sha256"] != first["model"]["sha256"]:
        models = [f"{one['model']['name']} ({one['model']['sha256'][:12]})" for one in (other, first)]
        found.append(f"The model is {models[0]}, not {models[1]}.")
    elif other["model"]["weights_hash"] != first["model"]["weights_hash"]:
        found.append("The model's external weights differ.")
    loads = [describe_load(one["workload"]) for one in (other, first)]
    if loads[0] != loads[1]:
        found.append(f"The workload differs: '{loads[0]}', not '{loads[1]}'.")
    elif other["workload"]["sha256"] != first["workload"]["sha256"]:
        found.append("The workload has other inputs or arrivals. Carry one over with --save-workload.")
    return found


def _caveats(first: Record, other: Record) -> list[str]:
    found = [noise] if (noise := describe_noise(other)) else []
    if other["slo_ms"] != first["slo_ms"]:
        found.append(
            "Its latency goal is not the first record's, so the rates that hold a goal don't compare."
        )
    if other["clinfer"] != first["clinfer"]:
        found.append(f"It was made by clinfer {other['clinfer']}, not {first['clinfer']}.")
    precisions = {side["name"]: side["precision"] for side in first["sides"]}
    for side in other["sides"]:
        if precisions.get(side["name"], side["precision"]) != side["precision"]:
            found.append(f"{side['name']} ran in {side['precision']}, not {precisions[side['name']]}.")
    return found
