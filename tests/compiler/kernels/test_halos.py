import itertools
import random

import numpy as np
import pytest

from clinfer.compiler.ir.rewriting import substitute
from clinfer.compiler.kernels.families import costs_of
from clinfer.compiler.kernels.halos import Halo, Plane
from clinfer.compiler.kernels.nvidia.tiles import HaloTiles
from clinfer.compiler.kernels.writer import KernelWriter, Tables
from clinfer.compiler.schedule.groups import count
from clinfer.compiler.schedule.operands import places_of
from clinfer.compiler.tuning.trial import Trial, agree
from tests.compiler.kernels.layers import product_of
from tests.small_models import NVIDIA, parse_model

CONVOLUTIONS = {
    "whole lines": ("3, 64, 7, 7", "40, 64, 3, 3", "pads = [1, 1, 1, 1]"),
    "strips": ("2, 256, 5, 48", "128, 256, 3, 3", "pads = [1, 1, 1, 1]"),
    "few channels": ("1, 16, 9, 32", "16, 16, 3, 3", "pads = [1, 1, 1, 1]"),
    "no padding": ("2, 96, 12, 18", "32, 96, 3, 3", "pads = [0, 0, 0, 0]"),
    "dilations": (
        "1, 48, 14, 19",
        "24, 48, 2, 5",
        "dilations = [3, 2], pads = [4, 0, 1, 5]",
    ),
    "groups": ("2, 64, 6, 8", "96, 32, 3, 3", "group = 2, pads = [1, 1, 1, 1]"),
    "sequence": ("2, 128, 200", "64, 128, 7", "dilations = [3], pads = [9, 9]"),
    "lines alone": ("2, 64, 9, 16", "64, 64, 1, 7", "pads = [0, 3, 0, 3]"),
    "frames": ("1, 32, 3, 6, 8", "32, 32, 1, 3, 3", "pads = [0, 1, 1, 0, 1, 1]"),
}


def convolution(image, filters, attributes):
    return parse_model(f"float[{image}] x, float[{filters}] Filters", f"y = Conv<{attributes}>(x, Filters)")


def address_if_inside(address, mask):
    return address if all(margin >= 0 for margin in mask) else None


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("rows", [64, 192])
def test_each_tap_finds_its_pixel_in_its_tiles_halo(name, rows):
    halo = Halo(KernelWriter(NVIDIA, Tables()), product_of(convolution(*CONVOLUTIONS[name])).group, rows)
    product, batch = halo.group.core, count(halo.group.core.batch) - 1
    for row, tap in itertools.product(range(count(product.rows)), range(halo.plane.taps)):
        pixel = halo.plane.corner_of(row) + halo.plane.reach_of(tap)
        assert 0 <= pixel - halo.plane.corner_of(row - row % rows) < halo.pixels
        places = places_of(row, product.rows) | places_of(tap, product.inner[:-1])
        places |= places_of(batch, product.batch) | {product.inner[-1]: 0}
        wanted = substitute((product.left.index[0], product.left.mask), places)
        assert address_if_inside(*halo.load_of(pixel, batch)) == address_if_inside(*wanted)


def test_a_wide_image_is_cut_into_strips_so_that_a_halo_is_mostly_its_tile():
    group = product_of(convolution("1, 32, 64, 256", "32, 32, 3, 3", "pads = [1, 1, 1, 1]")).group
    assert Halo(KernelWriter(NVIDIA, Tables()), group, 64).pixels == 10 * 10


@pytest.mark.parametrize(
    "layer",
    [
        ("1, 32, 8, w", "32, 32, 3, 3", "pads = [1, 1, 1, 1]"),
        ("2, 32, 17, 31", "64, 32, 3, 3", "strides = [2, 2], pads = [1, 1, 1, 1]"),
        ("1, 32, 9, 16", "32, 32, 7, 1", "pads = [3, 0, 3, 0]"),
        ("1, 32, 4, 4, 4", "32, 32, 3, 3, 3", "pads = [1, 1, 1, 1, 1, 1]"),
    ],
    ids=["open width", "strides", "taps along an outer axis alone", "three axes"],
)
def test_windows_that_lie_in_no_known_plane_have_no_halo(layer):
    assert Plane.of(product_of(convolution(*layer)).group.core) is None


@pytest.mark.nvidia
@pytest.mark.parametrize("name", [*CONVOLUTIONS, "bytes"])
def test_tiles_with_halos_agree_with_those_that_copy_each_tap(nvidia_device, name):
    if not nvidia_device.capabilities.warpgroup_mma:
        pytest.skip("needs wgmma")
    bytes_model = (
        "uint8[2, 256, 9, 16] x, int8[72, 256, 3, 3] Filters",
        "y = ConvInteger<pads = [1, 1, 1, 1]>(x, Filters)",
    )
    model = parse_model(*bytes_model) if name == "bytes" else convolution(*CONVOLUTIONS[name])
    sized = product_of(model, nvidia_device.capabilities)
    choices = [*costs_of(sized.group, nvidia_device.capabilities, sized.work)]
    plain = next(choice for choice in choices if choice.variant == "nvidia-mma")
    with_halos = random.Random(name).sample([item for item in choices if isinstance(item, HaloTiles)], 5)
    trial = Trial(nvidia_device, sized.group)
    kernels = [trial.write(choice) for choice in (plain, *with_halos)]
    wanted, *results = map(trial.outputs, kernels, trial.build(kernels))
    assert all(np.isfinite(output).all() and output.any() for output in wanted)
    assert [
        str(choice) for choice, own in zip(with_halos, results, strict=True) if not agree(own, wanted)
    ] == []
