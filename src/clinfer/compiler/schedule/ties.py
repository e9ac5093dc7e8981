"""A table of embeddings that is also a product's codes is read from those, and so is stored once."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from clinfer.compiler.ir.dtypes import UINT8
from clinfer.compiler.ir.evaluate import evaluate
from clinfer.compiler.ir.rewriting import masked, replace_loads
from clinfer.compiler.ir.tensor import Attention, Constant, Contract, Map, Tensor, in_order
from clinfer.compiler.ir.values import Value
from clinfer.compiler.schedule.groups import Product
from clinfer.compiler.schedule.target import Target


def read_tied_tables(
    tensors: Sequence[Tensor], cores: Mapping[Tensor, Product | Attention], target: Target
) -> None:
    products = {
        stored: (tensor.definition.right.source, core)
        for tensor, core in cores.items()
        if isinstance(core, Product) and isinstance(tensor.definition, Contract) and core.format.bits
        for stored in _stored_in(tensor.definition.right.source)
    }

    @functools.cache
    def tie_of(table: Tensor) -> Product | None:
        if table.dtype != UINT8 or table.rank != 2 or not table.is_constant:
            return None
        found = (products[stored] for stored in _stored_in(table) if stored in products)
        return next((core for codes, core in found if _holds(table, codes, core.format.bits)), None)

    def from_codes(load: Value) -> Value:
        if (product := tie_of(load.source)) is None:
            return load
        (column, byte), bits = load.index, product.format.bits
        parts = (
            target.code_at(product.packed.source, product.format, byte * (8 // bits) + part, column)
            << part * bits
            for part in range(8 // bits)
        )
        return masked(functools.reduce(operator.or_, parts).cast(UINT8), load.mask)

    for tensor in tensors if products else ():
        step = tensor.definition
        if isinstance(step, Map) and not tensor.is_constant and any(map(tie_of, tensor.sources)):
            tensor.define(replace(step, body=replace_loads(step.body, from_codes)))


def _stored_in(tensor: Tensor) -> list[Tensor]:
    return [item for item in in_order([tensor]) if isinstance(item.definition, Constant)]


def _holds(table: Tensor, codes: Tensor, bits: int) -> bool:
    """Whether each byte of the table is neighbouring codes, from its low bits up."""
    each = 8 // bits
    if not codes.is_constant or codes.shape != (table.shape[0], table.shape[1] * each):
        return False
    whole, parts = evaluate(table), evaluate(codes)
    return all(
        np.array_equal(whole >> part * bits & 2**bits - 1, parts[:, part::each]) for part in range(each)
    )
