import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from clinfer import ClinferError
from clinfer.vision import Frame
from tests.vision.models import noise, scene


def pixels_of(path):
    frame = Frame.open(path)
    rows = frame.planes[0].reshape(frame.height, frame.width, -1)
    return np.broadcast_to(rows, (frame.height, frame.width, 3)).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_as_its_exif_says(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(scene()).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        np.testing.assert_array_equal(pixels_of(tmp_path / "a.jpg"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("P", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "tif"), ("CMYK", "jpg"), ("RGB", "bmp")],
)
def test_each_way_to_store_colour_gives_the_same_picture(tmp_path, mode, suffix):
    Image.fromarray(scene()).convert(mode).save(tmp_path / f"a.{suffix}", quality=100)
    np.testing.assert_allclose(pixels_of(tmp_path / f"a.{suffix}"), scene(), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, suffix):
    grey = noise(8, 8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(pixels_of(tmp_path / f"a.{suffix}")[..., 0], grey)


def test_transparency_is_laid_over_white(tmp_path):
    Image.fromarray(np.array([[[0, 0], [0, 255], [0, 128]]], np.uint8)).save(tmp_path / "a.png")
    assert pixels_of(tmp_path / "a.png")[0, :, 0].tolist() == [255, 0, 127]


def test_a_colour_profile_is_left_alone_as_in_training(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    Image.fromarray(scene()).save(tmp_path / "a.png", icc_profile=swapped)
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), scene())
    np.testing.assert_array_equal(cv2.imread(tmp_path / "a.png")[..., ::-1], scene())


def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path):
    Image.fromarray(noise(64, 64, 3)).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(ClinferError, match=r"a\.jpg'.*truncated"):
        Frame.open(path)


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_is_turned_too(tmp_path, mode):
    levels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    Image.fromarray(levels).convert(mode).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    assert pixels_of(tmp_path / "a.tif")[..., 0].tolist() == [[3, 0], [4, 1], [5, 2]]


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_floats_are_scaled_by_their_likely_white(tmp_path, white):
    Image.fromarray(np.float32([[0, 0.2, 1]]) * white).save(tmp_path / "a.tif")
    assert pixels_of(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 51, 255]


def test_a_given_size_does_not_excuse_wrong_channels():
    with pytest.raises(ClinferError, match="is no rgb frame"):
        Frame(noise(30, 40, 4), "rgb", size=(30, 40))
