"""From a lowered program to fused groups: the passes, in order."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from clinfer.compiler.ir import build, sizes, values
from clinfer.compiler.ir.dtypes import FLOAT16
from clinfer.compiler.ir.indexing import offset_of, stride_along
from clinfer.compiler.ir.rewriting import Node, Rewriter, reductions_in, replace_loads, substitute
from clinfer.compiler.ir.tensor import (
    Attention,
    Call,
    Constant,
    Contract,
    Input,
    Map,
    Placement,
    Program,
    Result,
    Tensor,
    compute,
    in_order,
)
from clinfer.compiler.ir.values import loads_in
from clinfer.compiler.schedule.attention import find_attention
from clinfer.compiler.schedule.branches import copy_from_sources, put_shortcuts_first
from clinfer.compiler.schedule.channels import add_spare_channels
from clinfer.compiler.schedule.depths import cut_depths
from clinfer.compiler.schedule.drafts import Draft, form_drafts
from clinfer.compiler.schedule.epilogues import fuse_epilogues, without_unread
from clinfer.compiler.schedule.faint_columns import (
    exposed_products,
    is_faint_for_half,
    level_columns,
    lift_subnormal_columns,
)
from clinfer.compiler.schedule.formats import HALVES, SINGLES, Format
from clinfer.compiler.schedule.groups import (
    Buffer,
    Group,
    Product,
    ReadSizes,
    Routine,
    Schedule,
    Store,
    count,
)
from clinfer.compiler.schedule.layout import Layout, choose_layouts
from clinfer.compiler.schedule.narrow_groups import join_narrow_groups
from clinfer.compiler.schedule.neighbours import fuse_neighbours
from clinfer.compiler.schedule.operands import prepare_attention, prepare_product
from clinfer.compiler.schedule.pairs import pair_columns
from clinfer.compiler.schedule.precision import find_wide, format_of, is_window, named_origins
from clinfer.compiler.schedule.quantised import use_codes
from clinfer.compiler.schedule.ranges import watch_ranges
from clinfer.compiler.schedule.recurrences import prepare_recurrences
from clinfer.compiler.schedule.reductions import split_long_reductions
from clinfer.compiler.schedule.samples import takes_samples
from clinfer.compiler.schedule.scatters import sort_updates
from clinfer.compiler.schedule.siblings import merge_sibling_products
from clinfer.compiler.schedule.splitting import split_divided_axes
from clinfer.compiler.schedule.target import Target
from clinfer.compiler.schedule.thin_products import reshape_thin_products
from clinfer.compiler.schedule.ties import read_tied_tables
from clinfer.compiler.schedule.typical import settle_typical_sizes
from clinfer.compiler.schedule.weights import fold_scales_and_biases, orient_products
from clinfer.runtime.description import Precision
from clinfer.runtime.precautions import IN_PLACE

_LARGEST_FOLD = 1 << 25  # operations that numpy may spend on a constant, beyond a few for each source element
_BLAS_GAIN = 128
_WHOLE_PIXEL = 8  # channels


def schedule(
    program: Program,
    target: Target,
    *,
    precision: Precision,
    fuse: bool = True,
    overflowed: Collection[str] = (),
) -> Schedule:
    """Without `fuse`, every tensor reaches memory: a reference for tests.

    `overflowed` names the nodes and inputs whose values have proved too large for half.
    """
    origins = program.notes.origins
    outputs = _own_outputs(program.outputs)
    roots = [*dict.fromkeys(origins.values()), *outputs]
    settle_typical_sizes(in_order(roots))
    if fuse:
        find_attention(roots, target)
    widened = use_codes(roots, target)
    orient_products(roots)
    alignment = target.operand_rules(HALVES if precision == "fp16" else SINGLES).alignment
    if fuse:
        fold_scales_and_biases(roots)
        merge_sibling_products(roots)
        pair_columns(roots, [*program.placed])
        if alignment:
            add_spare_channels([*roots, *program.placed], alignment)
    join_narrow_groups(roots, max(target.traits.vector, alignment))
    exposed = exposed_products(roots) if precision == "fp16" or target.traits.zeroes_subnormals else {}
    for tensor, peaks in exposed.items() if target.traits.zeroes_subnormals else ():
        lift_subnormal_columns(tensor, peaks)
    faint = {tensor for tensor, peaks in exposed.items() if precision == "fp16" and is_faint_for_half(peaks)}
    prepare_recurrences(in_order(roots), target.traits, precision == "fp16", overflowed)
    if target.traits.sorts_updates:
        sort_updates(roots, target.traits)
    is_cut = fuse and precision == "fp16" and target.traits.cuts_depths
    partial = cut_depths(roots, target.traits, faint) if is_cut else set()
    ranges = watch_ranges(roots if fuse else ())
    split_long_reductions(roots, target)

    wide = find_wide(in_order(roots), overflowed, faint) | partial
    wide |= reshape_thin_products(roots, target.traits)  # their results keep the range of a product's
    tensors = in_order(roots)
    folded = _foldable(tensors) - set(outputs)
    heavy = [
        item for item in tensors if isinstance(item.definition, Contract | Attention) and item not in folded
    ]
    formats = {tensor: format_of(tensor, wide, "fp32" if tensor in faint else precision) for tensor in heavy}
    for tensor in heavy if precision == "fp16" and target.traits.half_sums else ():
        if formats[tensor] == HALVES and _has_weights(tensor):
            level_columns(tensor)
            formats[tensor] = HALVES.summed_in(FLOAT16)
        elif formats[tensor] == HALVES and isinstance(tensor.definition, Attention):
            tensor.definition = replace(tensor.definition, half_sums=True)
    cores = {tensor: _prepare(tensor, target, formats[tensor], widened.get(tensor, "")) for tensor in heavy}
    read_tied_tables(in_order(roots), cores, target)

    if fuse and target.traits.has_levels:
        put_shortcuts_first(in_order(roots))
    tensors = _in_run_order(roots, origins.get)
    folded = _foldable(tensors) - set(outputs)
    calls = dict.fromkeys(item.definition.call for item in tensors if isinstance(item.definition, Result))
    shared = {*program.inputs, *outputs, *origins.values()} - folded
    shared |= {item for call in calls if call.on_host for item in (*call.inputs, *call.results)} - folded
    pinned = {*shared, *(item for call in calls for item in (*call.inputs, *call.results))}
    pinned |= {*program.placed, *filter(_is_log_total, tensors)}
    products = [core for core in cores.values() if isinstance(core, Product)]
    pinned |= {load.source for core in products for load in loads_in(*core.expressions[1:])}
    operands = {load.source for core in cores.values() for load in core.expressions[:3] if load.op == "load"}
    stored = pinned | operands | {*ranges.watched} if fuse else set(tensors)
    stored |= {*filter(takes_samples, tensors)}

    drafts = form_drafts(
        [tensor for tensor in tensors if tensor not in folded], cores, stored, pinned, ranges.free
    )
    drafts, layouts = choose_layouts(drafts, target, pinned, wide, formats, precision)
    if fuse:
        drafts = fuse_epilogues(drafts, kept := shared | {*ranges.watched}, origins)
        if target.traits.has_levels:
            copy_from_sources(drafts)
            drafts = without_unread(drafts, kept)
    computed = {ranges.words, *(tensor for draft in drafts for tensor in draft.writes)}
    narrowed = {
        place.target: (IN_PLACE,)
        for tensor, place in program.placed.items()
        if place.target.dtype.itemsize < tensor.dtype.itemsize
    }

    @cache
    def buffer_of(tensor: Tensor) -> Buffer:
        if tensor in program.placed:
            return buffer_of(program.placed[tensor].target)
        layout = layouts[tensor]
        size = sizes.product(tensor.shape[axis] for axis in layout.order)
        if tensor in shared or tensor in computed:
            leaves = tensor in shared and tensor.dtype.kind in "iu" and tensor not in program.notes.read_sizes
            blamed = named_origins(tensor) if leaves or layout.dtype == FLOAT16 else ()
            blamed = blamed or narrowed.get(tensor, ())
            range_at = (buffer_of(ranges.words), ranges.watched[tensor]) if tensor in ranges.watched else None
            return Buffer(
                "shared" if tensor in shared else "scratch", layout.dtype, size, tensor, blamed, range_at
            )
        return Buffer("constant", layout.dtype, size, _in_memory_order(tensor, layout))

    steps: list[Group | ReadSizes] = [*ranges.clearing(buffer_of)]
    for made, draft in [(program.inputs, None), *((draft.writes, draft) for draft in drafts)]:
        steps += [_flatten(draft, layouts, buffer_of, program.placed, target)] if draft else []
        read = [tensor for tensor in made if tensor in program.notes.read_sizes and tensor in shared]
        steps += [
            ReadSizes(buffer_of(tensor), program.notes.read_sizes[tensor], " ".join(tensor.nodes))
            for tensor in read
            if origins.get(program.notes.read_sizes[tensor][0].atom) is tensor  # type: ignore[union-attr, arg-type]
        ]
    steps = fuse_neighbours(steps, target) if fuse else steps
    return Schedule(tuple(steps), tuple(map(buffer_of, program.inputs)), tuple(map(buffer_of, outputs)))


def _own_outputs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """An output has a fixed layout. One that is better off with another, or has no kernel, gets a copy."""
    return [
        tensor
        if isinstance(tensor.definition, Map | Result | Input) and not tensor.is_constant
        else compute(tensor.shape, tensor.at, tensor.dtype)
        for tensor in outputs
    ]


def _is_log_total(tensor: Tensor) -> bool:
    """Only its attention's own kernel can work it out."""
    return isinstance(tensor.definition, Map) and tensor.definition.body.op == "log_total"


def _has_weights(tensor: Tensor) -> bool:
    """Quantised ones are widened at each run, and can't be scaled beforehand."""
    product = tensor.definition
    return isinstance(product, Contract) and _foldable(in_order([product.right.source])) >= {
        product.right.source
    }


def _prepare(tensor: Tensor, target: Target, format: Format, note: str) -> Product | Attention:
    definition = tensor.definition
    assert isinstance(definition, Contract | Attention)
    if isinstance(definition, Attention):
        core: Product | Attention = prepare_attention(definition)
        reads = loads_in(*core.expressions)
    else:
        core = replace(prepare_product(definition, target, format), note=note)
        reads = loads_in(*core.expressions, *definition.finishing)
    tensor.sources = tuple(dict.fromkeys(load.source for load in reads))
    return core


def _in_run_order(roots: Sequence[Tensor], origin_of: Callable[[sizes.Atom], Tensor | None]) -> list[Tensor]:
    """Sources first, and a size that depends on data before anything that uses it."""
    ordered: dict[Tensor, None] = {}
    for root in sorted(roots, key=lambda tensor: tensor.serial):
        ordered.update(dict.fromkeys(in_order([root], stop=ordered.__contains__)))
    # What depends on no activation (masks, tables) goes first, so that it never holds back an epilogue.
    late: set[Tensor] = set()
    for tensor in ordered:
        waits = any(origin_of(symbol) is not None for symbol in tensor.symbols)
        heavy = isinstance(tensor.definition, Contract | Attention | Result)
        # Quantised weights are widened just before their use, so that the layers share one buffer.
        heavy |= isinstance(tensor.definition, Map) and tensor.definition.at_run_time
        if waits or heavy or not late.isdisjoint(tensor.sources):
            late.add(tensor)
    return sorted(ordered, key=late.__contains__)


def _foldable(tensors: Sequence[Tensor]) -> set[Tensor]:
    folded: set[Tensor] = set()
    for tensor in tensors:
        definition = tensor.definition
        if isinstance(definition, Constant):
            folded.add(tensor)
        elif (
            tensor.is_constant
            and isinstance(definition, Map | Contract)
            and folded.issuperset(tensor.sources)
        ):
            terms = [count(part.args[1]) for part in reductions_in(definition.body)]
            work = count([axis for axis in definition.axes if axis in definition.body.axes]) * max(
                terms, default=1
            )
            if isinstance(definition, Contract):
                work = sizes.maximum(work // _BLAS_GAIN, 4 * tensor.size)
            if work <= _LARGEST_FOLD + 4 * sum(int(source.size) for source in tensor.sources):
                folded.add(tensor)
    return folded


def _in_memory_order(tensor: Tensor, layout: Layout) -> Tensor:
    for axis in set(range(tensor.rank)) - set(layout.order):
        tensor = build.narrow(tensor, axis, 0, 1) if tensor.shape[axis] != 1 else tensor
    order = [*(axis for axis in range(tensor.rank) if axis not in layout.order), *layout.order]
    return tensor if list(layout.order) == sorted(layout.order) else build.transpose(tensor, order)


def _flatten(
    draft: Draft,
    layouts: dict[Tensor, Layout],
    buffer_of: Callable[[Tensor], Buffer],
    placed: Mapping[Tensor, Placement],
    target: Target,
) -> Group:
    def address(tensor: Tensor, index: Sequence[sizes.Size]) -> sizes.Size:
        if place := placed.get(tensor):
            tensor, index = (
                place.target,
                flat(substitute(place.index, dict(zip(place.axes, index, strict=True)))),
            )
        return offset_of(index, layouts[tensor].strides(tensor))

    def flat(value: Node) -> Node:
        return replace_loads(
            Rewriter(replace=lambda part: part.args[0] if part.op == "after" else part)(value),
            lambda load: values.load(
                buffer_of(load.source), [address(load.source, load.index)], load.mask, load.dtype
            ),
        )

    core: Product | Attention | Routine | Call | None = draft.core
    if isinstance(core, Call):
        core = Routine(core, tuple(map(buffer_of, core.inputs)), tuple(map(buffer_of, core.results)))
    elif isinstance(core, Product):
        factors = core.factors and replace(
            core.factors, scale=flat(core.factors.scale), zero=flat(core.factors.zero)
        )
        core = replace(core, left=flat(core.left), packed=flat(core.packed), factors=factors)
    elif isinstance(core, Attention):
        query, key, value, score = map(flat, core.expressions)
        core = replace(core, query=query, key=key, value=value, score=score)
    stores = tuple(
        Store(buffer_of(tensor), address(tensor, index), flat(value), draft.masks.get(tensor, ()))
        for tensor, (index, value) in draft.stores.items()
    )
    windows = {is_window(part) for part in reductions_in(*draft.expressions)}
    nodes = tuple(dict.fromkeys(draft.nodes))
    windowed = windows == {True} and not draft.columns
    windowed = windowed and (core is not None or not _sums_whole_pixels(stores, draft.axes))
    group = Group(draft.axes, draft.columns or (), core, stores, nodes, windowed=windowed)
    return group if core else split_divided_axes(group, target.traits.vector if windowed else 1)


def _sums_whole_pixels(stores: Sequence[Store], axes: Sequence[sizes.Atom]) -> bool:
    """As a convolution to one channel does. Its vectors must lie along those that it reads."""
    body, inner = reductions_in(*(store.value for store in stores))[0].args
    address = max(loads_in(body), key=lambda load: len(load.axes)).index[0]
    channels = max(
        (axis.extent for axis in inner if stride_along(address, axis) == 1), key=sizes.estimate, default=1
    )
    step = stride_along(address, axes[-1]) if axes else None
    return step is not None and sizes.estimate(step) >= sizes.estimate(channels) >= _WHOLE_PIXEL
