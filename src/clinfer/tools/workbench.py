"""What tools need of the engine and a session doesn't offer: a model's groups, and runs of any plan."""

from collections.abc import Sequence

from clinfer.compiler.graph import linked
from clinfer.compiler.ir import sizes
from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.ir.sizes import Atom
from clinfer.compiler.ir.tensor import Program
from clinfer.compiler.kernels.families import DeviceTarget, work_of
from clinfer.compiler.pipeline import deep_recursion, lower
from clinfer.compiler.schedule.groups import Group, Routine, buffers_of
from clinfer.compiler.schedule.scheduler import schedule
from clinfer.compiler.tuning.candidates import SizedGroup
from clinfer.device.capabilities import Capabilities
from clinfer.device.discovery import Device
from clinfer.engine.plans import Plans
from clinfer.engine.runs import Engine
from clinfer.runtime.description import Port, Precision
from clinfer.runtime.precautions import NONE, Precautions
from clinfer.runtime.signature import Signature


def groups_of(
    model: linked.Model,
    signature: Signature,
    shapes: Sequence[tuple[int, ...]],
    capabilities: Capabilities,
    *,
    precision: Precision,
    taken: Precautions = NONE,
) -> list[SizedGroup]:
    """The main graph's groups for inputs of these shapes, but for those whose sizes depend on data."""
    with deep_recursion():
        program = lower(model, signature, fallback=True, unassumed=taken.unassumed)
        steps = schedule(
            program,
            DeviceTarget(capabilities),
            precision="fp32" if taken.no_half else precision,
            overflowed=taken.wide,
        ).steps
        known = _open_sizes(program, shapes)
        found = []
        for group in steps:
            if isinstance(group, Group) and not isinstance(group.core, Routine):
                needed = substitute((work_of(group), *(item.size for item in buffers_of(group))), known)
                if sizes.is_static(needed) and 0 not in needed:
                    found.append(SizedGroup(group, known, int(needed[0])))
    return found


def _open_sizes(program: Program, shapes: Sequence[tuple[int, ...]]) -> dict[Atom, int]:
    return {
        size.atom: given
        for tensor, shape in zip(program.inputs, shapes, strict=True)
        for size, given in zip(tensor.shape, shape, strict=False)
        if isinstance(size, sizes.Expr) and size.atom
    }


def open_engine(plans: Plans, device: Device, ports: Sequence[Port] | None = None) -> Engine:
    ports = plans.description.inputs if ports is None else ports
    return Engine(plans, ports, device, warn=False, sleeps=False, memory_limit=None)


def launched_choices(engine: Engine) -> list[str]:
    """The choice of each kernel that the last run launched."""
    return [
        bound.segment.launches[number].choice
        for loaded in engine.loader.loaded()
        for bound in loaded.executor.segments
        for number in loaded.executor.active(bound)
    ]
