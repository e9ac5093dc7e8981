"""Matrix products and convolutions on a CPU."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from clinfer.compiler.ir import build, sizes
from clinfer.compiler.ir.dtypes import FLOAT32, INT32
from clinfer.compiler.ir.indexing import is_multiple, stride_along
from clinfer.compiler.ir.rewriting import substitute, walk
from clinfer.compiler.ir.sizes import Size, axes_of
from clinfer.compiler.ir.tensor import Tensor, compute
from clinfer.compiler.kernels import codes
from clinfer.compiler.kernels.choice import Choice, Costs
from clinfer.compiler.kernels.dots import add_dots, centre_of, centred
from clinfer.compiler.kernels.holes import ProductHoles
from clinfer.compiler.kernels.writer import Kernel, KernelWriter, function_text
from clinfer.compiler.schedule.formats import BYTES, PIECE, SINGLES, Format
from clinfer.compiler.schedule.groups import Buffer, Group, Product, count
from clinfer.compiler.schedule.operands import places_of
from clinfer.compiler.schedule.target import Matrix
from clinfer.device.capabilities import Capabilities

_LONGEST_CHUNK = 512
_MOST_STRIP_TILES, _LEAST_STRIP_TILES = 36, 4
_ITEMS_A_CORE = 8
_SHALLOW = 128  # up to this depth it shows whether the sums pass through memory on their way to the epilogue
_CHEAP = (
    "hole",
    "const",
    "load",
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "cast",
    "quantise",
)  # worth compiling once for each row


def block_panel(capabilities: Capabilities) -> int:
    return capabilities.vector_width * (4 if capabilities.vector_registers >= 32 else 2)


def panel_shape(columns: Size, capabilities: Capabilities, format: Format = SINGLES) -> tuple[int, int]:
    """The width and the number of the vectors across one panel of weights."""
    width, needed = capabilities.vector_width, sizes.estimate(columns)
    if format.bits:
        return width, block_panel(capabilities) // width
    while width > 4 and needed <= width // 2 and format != BYTES:
        width //= 2
    options = (4, 3, 2, 1) if capabilities.vector_registers >= 32 else (2, 3, 1)

    def cost(vectors: int) -> float:
        """Fewer vectors mean more loads for each multiplication."""
        return sizes.round_up(needed, vectors * width) * (1 + 0.4 / min(vectors, options[0]) ** 2)

    return width, min(options, key=cost)


def _in_pairs(format: Format, capabilities: Capabilities) -> bool:
    """Without a dot product of bytes, they are multiplied as pairs of 16-bit numbers."""
    return format == BYTES and not capabilities.byte_dot


def pack(matrix: Matrix, format: Format, capabilities: Capabilities) -> Tensor:
    """[panel][word of the depth][column]."""
    width, vectors = panel_shape(matrix.columns, capabilities, format)
    across = width * vectors
    per_word = 2 if _in_pairs(format, capabilities) else 4 if format == BYTES else 1
    panels = sizes.ceil_div(matrix.columns, across)
    if format.bits:
        words = codes.as_words(matrix, format)
        return compute(
            (panels, words.shape[1], across),
            lambda panel, word, column: words.padded(panel * across + column, word),
        )
    return compute(
        (matrix.batch, panels, matrix.depth // per_word, across, per_word),
        lambda batch, panel, word, column, part: matrix.element(
            batch, word * per_word + part, panel * across + column
        ),
        format.right,
    )


def panel_names(holes: ProductHoles, capabilities: Capabilities) -> dict[str, Any]:
    """What a template needs to read panels and to finish their rows."""
    width, vectors = panel_shape(holes.columns, capabilities, holes.product.format)
    return {
        "holes": holes,
        "width": width,
        "vectors": vectors,
        "panels": sizes.ceil_div(holes.columns, width * vectors),
        "whole_panels": is_multiple(holes.columns, width * vectors),
        "tail_width": holes.widest(width),
    }


def tallest_tile(vectors: int, capabilities: Capabilities, format: Format = SINGLES) -> int:
    # Besides the sums: the weights, a row's term, and with pairs a product that is not yet added.
    others = vectors + 1 + _in_pairs(format, capabilities)
    # Each row also takes a general register for its pointer.
    return min((capabilities.vector_registers - others) // vectors, 8)


def step_cost(tile_rows: int, vectors: int) -> float:
    """Of one step along the depth, in multiplications. Under 10 of them, each waits for the one before."""
    return max(tile_rows * vectors, 10, 2 * vectors + 2) + 0.6 * vectors + 1


def straggling(device: Capabilities) -> float:
    """The work-items by which the slowest core ends after the others."""
    return 0.15 * max(math.log2(device.compute_units), 1)


def steps_at_once(sums: int, steps: Size) -> int:
    """How far to unroll the depth. A large tile's step is long enough, and has no register to spare."""
    return next(number for number in (4, 3, 2, 1) if is_multiple(steps, number)) if sums < 16 else 1


def with_longest_run(product: Product) -> Product:
    """Taps that follow each other in memory, as in an image whose padding is stored, join the channels."""
    last = product.inner[-2:]
    if len(last) < 2 or any(not axes_of(margin).isdisjoint(last) for margin in product.left.mask):
        return product
    run = sizes.new_axis(count(last))
    left = substitute(product.left, places_of(run.expr, last))
    if stride_along(left.index[0], run) is None:
        return product
    return with_longest_run(replace(product, inner=(*product.inner[:-2], run), left=left))


def chunk_of(product: Product) -> Size:
    """How many words the innermost loop takes. It divides those of the channels."""
    channels = product.inner[-1].extent // (4 if product.format == BYTES else 1)
    multiple = PIECE if product.format.bits else 1
    if not isinstance(channels, int):
        return channels
    dividing = [size for size in range(multiple, _LONGEST_CHUNK + 1, multiple) if channels % size == 0]
    in_vectors = [size for size in dividing if product.skips_zeros and size % 16 == 0 and size >= 128]
    chunk = max(in_vectors or dividing)  # zeros are looked for a vector at a time
    return chunk if chunk >= 32 else channels


@dataclass(frozen=True)
class RegisterTiles(Choice):
    variant = "cpu-product"
    tile_rows: int
    strip_tiles: int  # tiles that one work-item takes, at most

    def write(self, writer: KernelWriter, group: Group) -> Kernel:
        assert isinstance(group.core, Product)
        product = with_longest_run(group.core)
        holes = ProductHoles(writer, replace(group, core=product))
        device = writer.capabilities
        names = panel_names(holes, device)
        format = product.format
        per_word = 4 if format == BYTES else 1
        chunk = chunk_of(product)
        chunks = count(product.inner[:-1]) * (holes.channels // per_word // chunk)
        block_chunks = max(1, _LONGEST_CHUNK // sizes.estimate(chunk))
        blocks = sizes.maximum(sizes.ceil_div(chunks, block_chunks), 1)
        stride = stride_along(product.left.index[0], product.inner[-1])
        stored, across = (
            INT32 if format == BYTES else FLOAT32 if format.bits else format.right,
            names["width"] * names["vectors"],
        )
        tiles, panels = sizes.ceil_div(holes.rows, self.tile_rows), names["panels"]
        panel_bytes = sizes.estimate(holes.depth) // per_word * across * stored.itemsize
        weight_bytes = panel_bytes * sizes.estimate(panels)
        band_panels = (
            _band_panels(panels, panel_bytes, holes.batches * tiles, device)
            if blocks == 1 and not format.bits
            else 1
        )
        shares = self.share_out(writer, holes, tiles, band_panels)
        row_step = stride_along(product.left.index[0], product.rows[-1]) if product.rows else None
        streams = weight_bytes <= device.cache_bytes // 6 and isinstance(chunk, int) and stride == 1
        if not (streams and device.has_prefetch and isinstance(row_step, int)):
            row_step = 0
        row_step //= per_word
        is_grouped = len(group.core.inner) > 1 and holes.batches != 1
        cheap = all(part.op in _CHEAP for part in walk(*(store.value for store in group.stores)))
        unroll = steps_at_once(self.tile_rows * names["vectors"], chunk)
        row_pace = row_step and min(4 * self.tile_rows * row_step // int(chunk), 64) * unroll
        fetches_weights = device.has_prefetch and not row_step and not format.bits
        left = f"__global const {'uint' if format == BYTES else 'float'}"
        define_steps(
            writer,
            holes,
            self.tile_rows,
            chunk,
            unroll,
            is_dense=stride == 1,
            left=left,
            weights="const float" if format.bits else f"__global const {writer.stored_type(stored)}",
            fetched_lines=-(-row_pace // 64) if row_step else int(fetches_weights),
        )
        body = writer.render(
            "cpu/product.cl",
            **names,
            **shares,
            tile_rows=self.tile_rows,
            strip_tiles=self.strip_tiles,
            whole_tiles=is_multiple(holes.rows, self.tile_rows),
            tiles=tiles,
            whole_bands=is_multiple(panels, shares["band_panels"]),
            batches_first=is_grouped
            and weight_bytes * sizes.estimate(holes.batches) <= device.cache_bytes // 2,
            bands_first=weight_bytes <= device.cache_bytes // 2,
            chunk=chunk,
            chunks=chunks,
            block_chunks=block_chunks,
            blocks=blocks,
            unroll=unroll,
            left=left,
            per_word=per_word,
            codes=codes,
            skips_padding=not (format == BYTES and centre_of(device)),
            stride=stride,
            row_step=row_step,
            row_pace=row_pace,
            stored=writer.stored_type(stored),
            step_bytes=across * stored.itemsize,
            fetches_weights=fetches_weights,
            fetch_row=holes.prefetch("row", "panel", across) if device.has_prefetch else "",
            from_registers=cheap and names["whole_panels"] and sizes.estimate(holes.depth) <= _SHALLOW,
            zeros=writer.buffer(zeros(int(chunk * stride))) if holes.bounds else "",  # type: ignore[operator]
        )
        return writer.finish("product", body, holes.batches * shares["strips"] * shares["bands"], 1)

    def share_out(
        self, writer: KernelWriter, holes: ProductHoles, tiles: Size, band_panels: int
    ) -> dict[str, Any]:
        """How the tiles and panels are dealt to work-items, for the template."""
        bands = sizes.ceil_div(panel_names(holes, writer.capabilities)["panels"], band_panels)
        strips = _strips(tiles, self.strip_tiles, holes.batches * bands, writer.capabilities)
        return {"skips_zeros": False, "band_panels": band_panels, "bands": bands, "strips": strips}


class _Term(NamedTuple):
    """How a row's word becomes an operand, and how its product with a vector joins a sum."""

    scalar_type: str
    scalar: str
    added: str


def define_steps(
    writer: KernelWriter, holes: ProductHoles, rows: int, steps: Size, unroll: int, **names: Hashable
) -> None:
    """The function `add_steps`."""
    device, format = writer.capabilities, holes.product.format
    width, vectors = panel_shape(holes.columns, device, format)
    tile = {"width": width, "vectors": vectors, "rows": rows}
    if _in_pairs(format, device):
        helpers = {name: writer.helper(name, "int", width) for name in ("widened_pairs", "dots_of_pairs")}
        writer.define("add_steps", function_text("cpu/pair_steps.cl", **tile, **helpers))
        return
    term = _Term(f"float{width}", "{}", "({scalar} * {vector} + {sum})")
    if format == BYTES:
        added = f"{add_dots(writer, width)}({{sum}}, {{scalar}}, {{vector}})"
        term = _Term("uint", centred("{}", centre_of(device)), added)
    names |= {
        "unroll": unroll,
        "rough_unroll": steps_at_once(0, steps),
        # Inlined, the loop would spill its sums to keep the constants that widen the codes.
        "stands_apart": bool(format.bits),
    }
    writer.define(
        "add_steps", function_text("cpu/steps.cl", sum_type=holes.sum_type, term=term, **tile, **names)
    )


def _band_panels(panels: Size, panel_bytes: int, tiles: Size, device: Capabilities) -> int:
    """Small panels go in bands, so that a tile's rows are found once and its results lie together."""
    if not isinstance(panels, int) or not panels:
        return 1
    most = device.cache_bytes // 8 // max(panel_bytes, 1)
    if isinstance(tiles, int):
        most = min(most, panels * -(-tiles // _LEAST_STRIP_TILES) // (_ITEMS_A_CORE * device.compute_units))
    return -(-panels // -(-panels // max(most, 1)))


def _strips(tiles: Size, strip_tiles: int, bands: Size, device: Capabilities) -> Size:
    """More and shorter ones, where the cores would have too few work-items to share."""
    wanted = sizes.ceil_div(_ITEMS_A_CORE * device.compute_units, sizes.maximum(bands, 1))
    return sizes.maximum(
        sizes.ceil_div(tiles, strip_tiles), sizes.minimum(wanted, tiles // _LEAST_STRIP_TILES)
    )


def zeros(length: int) -> Buffer:
    """What a row reads where its tap lies in the padding."""
    return Buffer("constant", FLOAT32, length, build.full([length], 0, FLOAT32))


def choices(group: Group, capabilities: Capabilities, work: int) -> Costs:
    product = group.core
    assert isinstance(product, Product)
    width, vectors = panel_shape(count(product.columns), capabilities, product.format)
    batches = sizes.estimate(count(product.batch))
    rows = max(work // batches, 1)
    panels = batches * sizes.ceil_div(sizes.estimate(count(product.columns)), width * vectors)
    tallest = tallest_tile(vectors, capabilities, product.format)
    costs: Costs = {}
    known = isinstance(count(product.rows), int)
    for tile_rows in range(1, tallest + 1) if known else (1, tallest):
        tiles = sizes.ceil_div(rows, tile_rows)
        step = step_cost(tile_rows, vectors)
        for strip_tiles in (_MOST_STRIP_TILES, 12, 4) if known else (24,):
            items = panels * sizes.ceil_div(tiles, strip_tiles)
            waves = sizes.ceil_div(items, capabilities.compute_units) + 0.15 + straggling(capabilities)
            costs[RegisterTiles(tile_rows, strip_tiles)] = waves * (panels * tiles / items + 0.3) * step
    return costs
