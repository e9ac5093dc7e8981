"""Products and windows whose shapes suit no tile."""

import pytest

from tests.small_models import GPU, check, launches_of, make_feeds, parse_model, plan, sizes_of


def channel_attention(image):
    return parse_model(
        f"float[1, 2, 12, {image}] x",
        """shape = Constant<value_ints = [0, 0, 0, -1]>() flat = Reshape(x, shape)
        unit = LpNormalization(flat)
        turned = Transpose<perm = [0, 1, 3, 2]>(unit) scores = MatMul(unit, turned)
        shares = Softmax(scores) y = MatMul(shares, flat)""",
    )


def test_many_tiny_matrices_are_multiplied_in_one_launch_without_packing(device):
    model = parse_model("float[70, 3, 5] a, float[70, 5, 4] b", "y = MatMul(a, b)")
    assert check(model, device).stats.launches == 1


@pytest.mark.parametrize("image", ["64, 128", "67, 71", "h, w"])
def test_a_deep_product_with_few_results_fills_a_gpu_and_stays_in_halves(image):
    model = channel_attention(image)
    compiled, shape = plan(model, GPU, precision="fp16"), make_feeds(model, {"h": 90, "w": 91})["x"].shape
    deep, last = (item for item in launches_of(compiled, shape) if item.kind == "product")
    assert sizes_of(compiled, shape)[deep.work_items] >= 16 * deep.work_group
    assert "half" in compiled.sources[last.source].text


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
@pytest.mark.parametrize("image", ["64, 128", "67, 71", "h, w"])
def test_the_parts_of_a_deep_product_add_up(device, image, precision, tolerance):
    model = channel_attention(image)
    for height, width in [(90, 91), (1, 3)] if "h" in image else [(0, 0)]:
        feeds = make_feeds(model, {"h": height, "w": width})
        check(model, device, feeds=feeds, precision=precision, tolerance=tolerance)


@pytest.mark.parametrize("image", ["50, 70", "h, w"])
def test_a_convolution_to_one_channel_reads_whole_pixels(device, image):
    model = parse_model(
        f"float[1, 3, {image}] x, float[16, 3, 1, 1] Mixing, float[1, 16, 3, 3] Filter",
        "a = Conv(x, Mixing) b = Relu(a) y = Conv<pads = [1, 1, 1, 1]>(b, Filter)",
    )
    assert launches_of(plan(model, GPU), (1, 3, 50, 70))[-1].choice.startswith("gpu-teams width=4")
    check(model, device, feeds=make_feeds(model, {"h": 9, "w": 7}))


def gram(first="Identity(flat)"):
    return parse_model(
        "float[b, 16, h, w] x",
        f"""shape = Constant<value_ints = [0, 0, -1]>() flat = Reshape(x, shape)
        one = Constant<value_ints = [1]>() end = Constant<value_ints = [1000000]>() rows = {first}
        turned = Transpose<perm = [0, 2, 1]>(rows) y = MatMul(rows, turned)""",
    )


def test_a_large_batch_of_small_images_needs_no_room_for_parts(gpu_family_device):
    feeds = make_feeds(model := gram(), {"b": 300, "h": 7, "w": 7})
    assert check(model, gpu_family_device, feeds=feeds).stats.device_bytes < 10 * feeds["x"].nbytes


def test_a_batch_that_may_be_empty_has_parts_too(device):
    model = gram("Slice(flat, one, end)")
    for batch, side in (3, 70), (1, 70), (2, 0):
        check(model, device, feeds=make_feeds(model, {"b": batch, "h": side, "w": 70}))
