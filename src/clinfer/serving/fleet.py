"""Which nodes of a Ray cluster can serve, and on what."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clinfer.device.discovery import select_device
from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.serving.pinning import Fingerprint, ModelFiles

# Ray hides a node's GPUs, from OpenCL too, in a process that reserves none. We can't reserve any:
# a fleet's nodes differ, and Ray doesn't count most OpenCL devices.
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")
RUNTIME_ENV = {"env_vars": {f"RAY_EXPERIMENTAL_NOSET_{variable}": "1" for variable in _HIDING}}
_SURVEY_SECONDS = 1800  # a node may have to download the models


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    devices: tuple[str, ...] = ()
    problem: str | None = None  # why it can't serve
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # by source

    def status(self) -> dict[str, Any]:
        return {"id": self.id, "address": self.address, "devices": self.devices, "problem": self.problem}


def survey_nodes(sources: Sequence[str], devices: Sequence[str], cpus: float) -> list[Node]:
    """The nodes that have CPUs to offer. Ray would start a replica on an unfit one again and again."""
    ray = import_extra("ray", "ray")
    pinned = import_extra("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
    look = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=RUNTIME_ENV)(_look_around)
    asked = {
        (node["NodeID"], node["NodeManagerAddress"]): look.options(
            scheduling_strategy=pinned(node["NodeID"], soft=False)
        ).remote(sources, devices)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU", 0) >= cpus
    }
    if not asked:
        raise ClinferError(f"No node of the Ray cluster has the {cpus:g} CPUs that a replica takes.")
    ray.wait([*asked.values()], num_returns=len(asked), timeout=_SURVEY_SECONDS)
    nodes = []
    for place, answer in asked.items():
        try:
            names, fingerprints = ray.get(answer, timeout=1)
            nodes.append(Node(*place, devices=names, fingerprints=fingerprints))
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", error)).strip()
            nodes.append(Node(*place, problem=cause.splitlines()[-1] if cause else type(error).__name__))
    return nodes


def placement(nodes: Sequence[Node], replicas: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the deployment and of its actors that keep replicas on the nodes that can serve."""
    unfit = [node for node in nodes if node.problem]
    if len(unfit) == len(nodes):
        raise ClinferError(f"No node of the Ray cluster can serve. {unfit[0].address}: {unfit[0].problem}")
    for node in unfit:
        warnings.warn(f"Node {node.address} gets no replica. {node.problem}", ClinferWarning, stacklevel=4)
    spread = {"num_replicas": len(nodes) - len(unfit), "max_replicas_per_node": 1}
    # By exclusion, so that a node that joins later can take over a lost one's replica.
    avoid = {"label_selector": {"ray.io/node-id": f"!in({','.join(node.id for node in unfit)})"}}
    return {"num_replicas": replicas} if replicas else spread, avoid if unfit else {}


def common_fingerprints(nodes: Sequence[Node]) -> dict[str, Fingerprint]:
    """What every replica must load, now and when it replaces another."""
    first, *others = (node for node in nodes if not node.problem)
    for node in others:
        for source, fingerprint in first.fingerprints.items():
            if node.fingerprints[source] != fingerprint:
                raise ClinferError(
                    f"The nodes {first.address} and {node.address} hold different models as '{source}'. "
                    "Give every node the same files."
                )
    return first.fingerprints


def fingerprints_here(sources: Sequence[str]) -> dict[str, Fingerprint]:
    return {source: ModelFiles(source).fingerprint for source in sources}


def _look_around(
    sources: Sequence[str], devices: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, Fingerprint]]:
    for source in sources:
        if "://" not in source and not Path(source).exists():
            raise ClinferError(f"It has no file '{source}'. Use shared storage, or an hf:// address.")
    names = tuple(f"{device.name} ({device.platform})" for device in map(select_device, devices))
    return names, fingerprints_here(sources)
