import gc
from dataclasses import replace

import cv2
import numpy as np
import PIL
import pytest
from PIL import Image

from clinfer import ClinferError
from clinfer.vision import Convolution, Frame, Gaussian, OpenCLStep, Preprocess, Sobel
from clinfer.vision.frames.formats import plane_shapes
from tests.vision.models import noise, taking

GREY_LEVELS = 1.5
PILLOW = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "area": Image.BOX}
OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
RESIZES = [
    ((97, 131), (32, 45)),
    ((31, 23), (75, 150)),
    ((90, 20), (33, 61)),
    ((96, 192), (32, 64)),
    ((64, 64), (32, 32)),
    ((40, 40), (40, 40)),
    ((1, 1), (5, 3)),
    ((9, 3000), (4, 2)),
    ((270, 1921), (224, 224)),
]


@pytest.fixture(scope="module")
def session(device):
    return taking(device)


def levels(session, frame, size=None, **options):
    prepare = Preprocess(session, size or (frame.height, frame.width), scale=1, **options)
    return prepare(frame).numpy()[0].transpose(1, 2, 0)


def assert_close(found, expected, tolerance=GREY_LEVELS):
    assert found.shape == expected.shape
    assert np.abs(found - expected.astype(np.float64)).max() <= tolerance


def as_pillow_13_resizes(pixels, size, filter):
    image = Image.fromarray(pixels)
    fewer_rows, fewer_columns = np.subtract(pixels.shape[:2], size)
    if int(PIL.__version__.split(".")[0]) < 13 and fewer_rows > max(2 * fewer_columns, 0):
        image = image.resize((image.width, size[0]), PILLOW[filter])  # older ones do this pass second
    return np.asarray(image.resize(size[::-1], PILLOW[filter]))


@pytest.mark.parametrize("filter", PILLOW)
def test_antialiased_filters_match_pillow(session, filter):
    for source, size in RESIZES:
        pixels = noise(*source, 3)
        expected = as_pillow_13_resizes(pixels, size, filter)
        assert_close(levels(session, Frame(pixels), size, filter=filter), expected)


@pytest.mark.parametrize("filter", OPENCV)
def test_plain_filters_match_opencv(session, filter):
    for source, size in RESIZES:
        pixels = noise(*source, 3)
        expected = cv2.resize(pixels, size[::-1], interpolation=OPENCV[filter])
        assert_close(levels(session, Frame(pixels), size, filter=filter, antialias=False), expected)


@pytest.mark.parametrize(
    ("format", "shape", "conversion"),
    [
        ("bgr", (48, 70, 3), cv2.COLOR_BGR2RGB),
        ("rgba", (48, 70, 4), cv2.COLOR_RGBA2RGB),
        ("bgra", (48, 70, 4), cv2.COLOR_BGRA2RGB),
        ("grey", (48, 70), cv2.COLOR_GRAY2RGB),
        ("nv12", (72, 70), cv2.COLOR_YUV2RGB_NV12),
        ("nv21", (72, 70), cv2.COLOR_YUV2RGB_NV21),
        ("i420", (72, 70), cv2.COLOR_YUV2RGB_I420),
        ("yuyv", (48, 70, 2), cv2.COLOR_YUV2RGB_YUYV),
        ("uyvy", (48, 70, 2), cv2.COLOR_YUV2RGB_UYVY),
    ],
)
def test_formats_match_opencv_with_and_without_row_padding(session, format, shape, conversion):
    data = noise(*shape)
    expected = cv2.cvtColor(data, conversion)
    padded = noise(shape[0], shape[1] + 9, *shape[2:], seed=1)
    padded[:, : shape[1]] = data
    for frame in (
        Frame(data, format),
        Frame(padded[:, : shape[1]], format),
        Frame(data.tobytes(), format, size=(48, 70)),
    ):
        assert_close(levels(session, frame), expected, 1)
    assert_close(
        levels(session, Frame(data, format), (21, 33), antialias=False), cv2.resize(expected, (33, 21))
    )


@pytest.mark.parametrize(("matrix", "red", "blue"), [("bt601", 0.299, 0.114), ("bt709", 0.2126, 0.0722)])
@pytest.mark.parametrize("value_range", ["limited", "full"])
def test_odd_sized_yuv_decodes_to_the_colours_that_were_encoded(session, matrix, red, blue, value_range):
    blocks = noise(11, 19, 3).astype(np.float64)
    luma = blocks @ [red, 1 - red - blue, blue]
    chroma = np.stack([(blocks[..., 2] - luma) / (2 - 2 * blue), (blocks[..., 0] - luma) / (2 - 2 * red)], -1)
    if value_range == "limited":
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    luma = np.rint(luma).astype(np.uint8).repeat(2, 0).repeat(2, 1)[:21, :37]
    chroma = np.rint(chroma + 128).clip(0, 255).astype(np.uint8)
    flat = np.zeros((32, 64), np.uint8)
    flat[:21, :37], flat[21:, :38] = luma, chroma.reshape(11, 38)
    colour = {"matrix": matrix, "range": value_range}
    for frame in (
        Frame((luma, chroma), "nv12", **colour),
        Frame((luma, chroma[..., 0], chroma[..., 1]), "i420", **colour),
        Frame(flat.tobytes(), "nv12", size=(21, 37), stride=64, **colour),
    ):
        # Encoding rounded each sample by up to half a step, which the matrix magnifies.
        assert_close(levels(session, frame), blocks.repeat(2, 0).repeat(2, 1)[:21, :37], 2)


def test_flipped_and_channel_reversed_views_are_read_as_they_look(session):
    pixels = noise(20, 30, 3)[::-1, ::-1, ::-1]
    assert_close(levels(session, Frame(pixels)), pixels, 0)


@pytest.mark.parametrize(
    ("shape", "resized", "corner"), [((90, 160), (36, 64), (14, 0)), ((100, 51), (64, 33), (0, 15))]
)
def test_a_letterbox_is_centred_between_grey_bars(session, shape, resized, corner):
    pixels, expected = noise(*shape, 3), np.full((64, 64, 3), 114)
    expected[corner[0] :, corner[1] :][: resized[0], : resized[1]] = cv2.resize(pixels, resized[::-1])
    assert_close(levels(session, Frame(pixels), (64, 64), fit="letterbox", antialias=False), expected)


def test_a_crop_resizes_the_short_side_and_keeps_the_centre(session):
    pixels = noise(100, 150, 3)
    expected = np.asarray(Image.fromarray(pixels).resize((96, 64), Image.BILINEAR))[4:60, 20:76]
    assert_close(levels(session, Frame(pixels), (56, 56), fit="crop", crop_fraction=0.875), expected)


@pytest.mark.parametrize(
    ("declared", "axes", "tolerance"),
    [
        ("float[1,3,10,14]", (2, 0, 1), 1e-5),
        ("float16[n,10,14,3]", (0, 1, 2), 4e-3),
        ("float[3,10,14]", (2, 0, 1), 1e-5),
    ],
)
def test_values_are_normalised_into_the_layout_and_type_of_the_input(device, declared, axes, tolerance):
    session, pixels = taking(device, declared), noise(10, 14, 3)
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
    prepared = Preprocess(session, order="bgr", mean=mean, std=std)(Frame(pixels))
    found = session.run_on_device(None, {"x": prepared})[0].numpy()
    assert_close(found.squeeze(), ((pixels[..., ::-1] / 255 - mean) / std).transpose(axes), tolerance)


def test_a_model_of_grey_bytes_gets_luma_unscaled(device):
    pixels = noise(10, 14, 3)
    found = Preprocess(taking(device, "uint8[1,10,14,1]"))(Frame(pixels)).numpy()
    assert found.dtype == np.uint8
    assert_close(found[0, ..., 0], cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), 1)


def test_pocl_builds_the_cpus_kernel_rightly(pocl_device):
    nv12 = noise(90, 100)
    found = Preprocess(taking(pocl_device), (25, 37), scale=1, antialias=False)(Frame(nv12, "nv12")).numpy()
    assert_close(
        found[0].transpose(1, 2, 0), cv2.resize(cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12), (37, 25))
    )


def test_a_new_frame_size_builds_nothing_and_a_frame_is_one_launch(session):
    prepare = Preprocess(session, (32, 32), fit="stretch", filter="bicubic")
    prepare(Frame(noise(50, 60, 3)))
    before = session.stats
    for shape in (7, 3001), (480, 40), (33, 33):
        prepare(Frame(noise(*shape, 3)))
    assert (session.stats.kernels_built, session.stats.launches) == (
        before.kernels_built,
        before.launches + 3,
    )


@pytest.mark.parametrize("memory", ["in place", "mapped", "card"])
def test_each_way_to_the_device_lets_the_caller_reuse_the_frame(cpu_device, memory):
    session = taking(cpu_device)
    link = session._link
    link.memory.capabilities = replace(
        link.memory.capabilities,
        shares_host_memory=memory != "card",
        wraps_host_pointers=memory == "in place",
    )
    prepare = Preprocess(session, (10, 16), scale=1, antialias=False)
    for reused in (
        np.empty((120, 100), np.uint8),
        np.empty((120, 128), np.uint8)[:, :100],
        prepare.mapped((120, 100)),
    ):
        prepared = []
        for seed in range(8):
            reused[:] = noise(120, 100, seed=seed)
            prepared.append(prepare(Frame(reused, "nv12")))
        reused[:] = 0
        for seed, found in enumerate(prepared):
            expected = cv2.resize(cv2.cvtColor(noise(120, 100, seed=seed), cv2.COLOR_YUV2RGB_NV12), (16, 10))
            assert_close(found.numpy()[0].transpose(1, 2, 0), expected)


@pytest.mark.parametrize("antialias", [False, True], ids=["some rows", "all rows"])
def test_a_large_frame_is_copied_for_a_card_in_pieces_and_arrives_whole(cpu_device, antialias):
    card = cpu_device.restricted(replace(cpu_device.capabilities, shares_host_memory=False))
    for rows in noise(1620, 1920), noise(1620, 2048)[:, :1920]:
        found, expected = (
            Preprocess(taking(device), (360, 640), antialias=antialias)(Frame(rows, "nv12")).numpy()
            for device in (card, cpu_device)
        )
        np.testing.assert_array_equal(found, expected)


def test_a_frame_that_is_still_on_its_way_to_a_card_outlives_its_preprocess(cpu_device):
    session = taking(cpu_device.restricted(replace(cpu_device.capabilities, shares_host_memory=False)))
    frame, busy = Frame(noise(600, 600, 3)), Preprocess(session, (1500, 1500))
    expected = Preprocess(session, (32, 32))(frame).numpy()
    for _ in range(5):
        prepare = Preprocess(session, (32, 32))
        prepare(frame).numpy()
        busy(frame)
        found = prepare(frame)
        del prepare
        np.testing.assert_array_equal(found.numpy(), expected)


def test_filter_steps_match_opencv(session):
    pixels = noise(20, 31, 3)
    exact, weights = pixels.astype(np.float32), np.arange(12, dtype=np.float32).reshape(3, 4) - 5
    across, down = cv2.Sobel(exact, -1, 1, 0), cv2.Sobel(exact, -1, 0, 1)
    for steps, expected in [
        ([Gaussian(1.5, 7)], cv2.GaussianBlur(exact, (7, 7), 1.5)),
        ([Sobel("x")], across),
        ([Sobel("y")], down),
        ([Sobel()], np.hypot(across, down)),
        ([Convolution(weights), Sobel("x")], cv2.Sobel(cv2.filter2D(exact, -1, weights), -1, 1, 0)),
    ]:
        assert_close(levels(session, Frame(pixels), steps=steps), expected, 0.01)


def test_a_users_kernel_sees_the_picture_but_not_the_bars(session):
    invert = """kernel void invert(global const float *source, global float *target, int height, int width) {
        int at = (get_global_id(2) * height + get_global_id(1)) * width + get_global_id(0);
        target[at] = 255.0f - source[at]; }"""
    pixels, expected = noise(8, 16, 3), np.full((16, 16, 3), 114)
    expected[4:12] = 255 - pixels
    found = levels(session, Frame(pixels), (16, 16), fit="letterbox", steps=[OpenCLStep(invert, "invert")])
    assert_close(found, expected, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (9, 8)}, "takes .height, width"),
        ({"size": (0, 8)}, "size is"),
        ({"fit": "zoom"}, "letterbox"),
        ({"fit": "aspect"}, "open size"),
        ({"filter": "lanczos"}, "bicubic"),
        ({"std": (1, 0, 1)}, "divided"),
        ({"mean": (1, 2)}, "mean is"),
        ({"scale": float("nan")}, "scale is"),
        ({"input": "other"}, "no input named 'other'"),
        ({"steps": [Gaussian(1, 4)]}, "odd"),
        ({"steps": [Convolution([1, 2])]}, "2-D"),
        ({"steps": [OpenCLStep("kernel void k(int a) { oops }", "k")]}, "oops"),
        ({"steps": [OpenCLStep("kernel void k(int a) {}", "k")]}, "takes 1 arguments"),
    ],
)
def test_bad_options_are_named(cpu_device, options, message):
    with pytest.raises(ClinferError, match=message):
        Preprocess(taking(cpu_device, "float[1,3,8,8]"), **options)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.zeros((4, 4, 3), np.float32),), {}, "uint8"),
        ((noise(4, 4),), {}, "no rgb frame"),
        ((noise(0, 4, 3),), {}, "size"),
        ((noise(7, 4), "nv12"), {}, "3/2"),
        ((noise(6, 5), "nv12"), {}, "6 bytes"),
        ((noise(4, 4, 3), "hsv"), {}, "format is"),
        ((bytes(10), "nv12"), {}, "needs size"),
        ((bytes(23), "nv12"), {"size": (4, 4)}, "too few"),
        ((bytes(99), "rgb"), {"size": (4, 4), "stride": 11}, "stride is"),
        ((noise(4, 4, 3),), {"size": (5, 4)}, "5 rows"),
    ],
)
def test_a_frame_that_would_be_misread_is_refused(arguments, options, message):
    with pytest.raises(ClinferError, match=message):
        Frame(*arguments, **options)


@pytest.mark.parametrize(
    ("format", "lanes"), [("rgb", 8), ("bgra", 16), ("grey", 8), ("nv21", 16), ("i420", 8), ("uyvy", 8)]
)
def test_the_cpus_kernel_agrees_with_the_gpus_at_awkward_sizes(cpu_device, gpu_family_device, format, lanes):
    on_cpu = taking(cpu_device.restricted(replace(cpu_device.capabilities, vector_width=lanes)))
    on_gpu, random = taking(gpu_family_device), np.random.default_rng(0)
    sizes = [(1, 1), (3, 2000), (1500, 5), (33, 65), *random.integers(1, 400, (6, 2)).tolist()]
    for fit, filter, antialias, target in [
        ("stretch", "bicubic", True, (9, 21)),
        ("letterbox", "bilinear", False, (70, 700)),
        ("crop", "bicubic", False, (130, 97)),
    ]:
        options = {"fit": fit, "filter": filter, "antialias": antialias, "scale": 1}
        ours, other = (Preprocess(session, target, **options) for session in (on_cpu, on_gpu))
        for size in sizes if fit != "crop" else sizes[3:]:
            frame = Frame(
                [noise(*shape, seed=shape[1]) for shape in plane_shapes(format, *size)], format, size=size
            )
            # A tie in rounding to bytes may fall either way.
            np.testing.assert_allclose(
                ours(frame).numpy(), other(frame).numpy(), atol=1.3, err_msg=f"{fit} {size}"
            )


def test_queued_frames_outlive_their_preprocessor(portable_device):
    session, frames = taking(portable_device), [Frame(noise(*shape, 3)) for shape in ((50, 60), (480, 640))]
    expected = [Preprocess(session, (32, 32))(frame).numpy() for frame in frames]
    for _ in range(40):
        found = [Preprocess(session, (32, 32))(frame) for frame in frames]
        gc.collect(0)
        assert all(np.array_equal(item.numpy(), right) for item, right in zip(found, expected, strict=True))


def test_names_may_be_written_as_their_standards_write_them(cpu_device):
    session, planes = taking(cpu_device), noise(18, 20)
    loose = Preprocess(session, np.array([6, 6]), fit="centre crop", filter="BICUBIC", order="BGR")
    strict = Preprocess(session, (6, 6), fit="crop", filter="bicubic", order="bgr")
    np.testing.assert_array_equal(
        loose(Frame(planes, "NV12", size=np.array([12, 20]), matrix="BT.709", range="Full")).numpy(),
        strict(Frame(planes, "nv12", matrix="bt709", range="full")).numpy(),
    )
