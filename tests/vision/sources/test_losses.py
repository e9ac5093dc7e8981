"""Video files with a damaged part, and sound ones that resemble them."""

import threading
from fractions import Fraction

import av
import numpy as np
import pytest

from clinfer.vision import open_source
from clinfer.vision.sources.base import Item
from tests.vision.models import noise

RATE = 10


def write(path, numbers=range(60), sound_seconds=0):
    """Each frame is shown at its number's time."""
    with av.open(str(path), "w") as file:
        video = file.add_stream("mjpeg" if path.suffix == ".avi" else "libx264", RATE, {"g": "1"})
        video.width, video.height = 256, 128
        video.pix_fmt = "yuvj420p" if path.suffix == ".avi" else "yuv420p"
        if sound_seconds:
            sound = file.add_stream("mp2", 48000, layout="mono")
            samples = np.zeros((1, 48000 * sound_seconds), np.int16)
            silence = av.AudioFrame.from_ndarray(samples, layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            file.mux(sound.encode(silence) + sound.encode())
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(noise(128, 256, 3, seed=number), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, RATE)
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return path


def items_of(path):
    return list(open_source(path).read(threading.Event()))


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + len(data) // 10] = bytes(len(data) // 10)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_lost_frames_are_reported_and_later_ones_keep_their_numbers(tmp_path, suffix):
    items = items_of(zero_the_middle(write(tmp_path / f"a.{suffix}")))
    kept = {number: item.time for number, item in enumerate(items) if isinstance(item, Item)}
    assert len(kept) < 56 and max(kept) == 59
    assert all(number == round((time - kept[0]) * RATE) for number, time in kept.items())


def test_an_avi_s_loss_is_reported_at_its_end(tmp_path):
    assert "of the 6.0 s" in items_of(zero_the_middle(write(tmp_path / "a.avi")))[-1].message


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_file_that_is_cut_short_says_so(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "cut short" in items_of(path)[-1].message


@pytest.mark.parametrize("suffix", ["mkv", "ts", "avi", "mp4"])
def test_a_varying_rate_and_longer_sound_are_no_loss(tmp_path, suffix):
    items = items_of(write(tmp_path / f"a.{suffix}", [*range(20), 21, *range(40, 50)], sound_seconds=8))
    assert [type(item) for item in items] == [Item] * 31
