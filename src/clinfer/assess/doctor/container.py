"""The lines that a Compose service lacks."""

import json
from pathlib import Path

from clinfer.assess.doctor.evidence import Evidence
from clinfer.assess.doctor.hardware_checks import absent_nodes, denied_nodes, rusticl_setting
from clinfer.assess.doctor.system import System

_NVIDIA_RESERVATION = """deploy:
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}"""


def missing_compose_lines(evidence: Evidence, cache_folder: Path) -> str:
    """A Compose file that holds only what is to be added; empty outside a container."""
    system = evidence.system
    if not system.in_container:
        return ""
    unusable = [gpu for gpu in system.gpus if not evidence.gpu_works(gpu.vendor)]
    nodes = list(dict.fromkeys(node for gpu in unusable for node in absent_nodes(system, gpu)))
    devices = [node for node in nodes if "nvidia" not in node]
    numbers = {system.group_of(node)[0] for node in denied_nodes(system)} - set(system.groups)
    groups = [f'"{number}"' for number in sorted(numbers)]
    if devices:
        node = "/dev/dri/renderD128" if devices[0] == "/dev/dri" else devices[0]
        groups.append(f'"${{GPU_GROUP}}"  # on the host: export GPU_GROUP=$(stat -c %g {node})')
    variables = []
    offered = system.environment.get("NVIDIA_DRIVER_CAPABILITIES", "").split(",")
    if any(gpu.vendor == "NVIDIA" for gpu in unusable) and not {"compute", "all"} & set(offered):
        variables.append("NVIDIA_DRIVER_CAPABILITIES=compute,utility")
    if setting := rusticl_setting(evidence):
        variables.append(json.dumps(f"RUSTICL_ENABLE={setting}"))
    volumes = (
        [] if _outlives_container(system, cache_folder) else [json.dumps(f"clinfer-cache:{cache_folder}")]
    )

    lines = _NVIDIA_RESERVATION.splitlines() if len(devices) < len(nodes) else []
    sections = {"devices": devices, "group_add": groups, "environment": variables, "volumes": volumes}
    for name, items in sections.items():
        lines += [f"{name}:", *(f"  - {item}" for item in items)] if items else []
    if not lines:
        return ""
    declared = ["volumes:", "  clinfer-cache:"] if volumes else []
    return "\n".join(["services:", "  app:", *(f"    {line}" for line in lines), *declared])


def _outlives_container(system: System, folder: Path) -> bool:
    """Whether the folder is on a mount of its own that is not in memory."""
    mounts = {}
    for line in system.read("/proc/self/mountinfo").splitlines():
        place, _, source = line.partition(" - ")
        if len(place.split()) > 4 and source:
            mounts[Path(place.split()[4].replace(r"\040", " "))] = source.split()[0]
    nearest = next((path for path in (folder, *folder.parents) if path in mounts), Path("/"))
    return nearest != Path("/") and mounts[nearest] != "tmpfs"
