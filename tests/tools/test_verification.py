"""Faults are put into the engine, and `verify` must find them."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.compiler.kernels.families import DeviceTarget
from clinfer.compiler.schedule import scheduler
from clinfer.compiler.schedule.groups import Product
from clinfer.tools.verification import compare, verify
from tests.small_models import make_feeds, parse_model

MODEL = parse_model(
    "float[4, 16] x, float[16, 16] First, float[16, 16] Second",
    """side = Abs(x) a = MatMul(x, First) b = Tanh(a) c = Softmax(b) d = MatMul(c, Second)
    e = Add(d, side) y = Neg(e)""",
)


def verified(device):
    return verify(InferenceSession(MODEL, device=device), make_feeds(MODEL, {}))


def test_a_sound_engine_agrees(cpu_device):
    result = verified(cpu_device)
    assert result.agrees and result.divergence is None
    assert result.outputs[0].error < 1e-5


def test_a_fault_in_every_product_is_blamed_on_the_first(cpu_device, uncached_plans, monkeypatch):
    pack = DeviceTarget.pack

    def pack_wrongly(target, matrix, half):
        return pack(target, replace(matrix, element=lambda *at: matrix.element(*at) * 1.5), half)

    monkeypatch.setattr(DeviceTarget, "pack", pack_wrongly)
    result = verified(cpu_device)
    found = result.divergence
    assert not result.agrees
    assert (found.node, found.operator, found.agrees_unfused) == ("a", "MatMul", False)
    assert found.value.error == pytest.approx(0.5, abs=1e-4)


def test_a_fault_that_only_fusion_shows_is_found_with_its_kernel(cpu_device, uncached_plans, monkeypatch):
    flatten = scheduler._flatten

    def spoil_fused_sum(*arguments):
        group = flatten(*arguments)
        fused = isinstance(group.core, Product) and "e" in group.nodes
        stores = tuple(replace(store, value=store.value * 2.0) for store in group.stores)
        return replace(group, stores=stores) if fused else group

    monkeypatch.setattr(scheduler, "_flatten", spoil_fused_sum)
    found = verified(cpu_device).divergence
    assert (found.node, found.agrees_unfused) == ("e", True)
    assert "d" in found.kernel_nodes


@pytest.mark.parametrize(
    ("ours", "theirs", "agrees"),
    [
        ([1.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], True),
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.1, -3.4e38], [1.0, -3.4e38], False),
        ([0.5], [0.0], False),
        ([1_000_000], [1_000_001], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_masks_nans_integers_and_shapes_hide_no_difference(ours, theirs, agrees):
    assert (compare("y", np.array(ours), np.array(theirs), 1e-4).problem is None) == agrees
