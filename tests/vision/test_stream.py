"""`clinfer stream`, as a user runs it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnx
import pytest

from tests.cli.program import clinfer, clinfer_json
from tests.vision.cameras import RATE, RtspCamera, moving_square, write_video
from tests.vision.models import cell_detector


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(cell_detector(), path := tmp_path_factory.mktemp("stream") / "cells.onnx")
    return path


def start(*arguments):
    command = [sys.executable, "-m", "clinfer", "stream", *map(str, arguments), "--device", "cpu"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def columns(lines):
    return [found["box"][0] / 32 for line in lines for found in line["detections"]]


def frames_of(path):
    with av.open(path) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


def test_with_no_flags_it_says_what_it_chose_and_writes_a_line_a_frame(model, tmp_path):
    finished = clinfer("stream", model, write_video(tmp_path / "a.mp4", moving_square(6), spoil=[4]))
    lines = [*map(json.loads, finished.stdout.splitlines())]
    assert [line["frame"] for line in lines] == columns(lines) == [0, 1, 2, 3, 5]
    assert lines[1]["time"] == 1 / RATE and lines[1]["version"] == 1
    assert lines[1]["detections"] == [
        {"class": 0, "label": "red", "score": pytest.approx(1, abs=0.05), "box": [32, 32, 64, 64]}
    ]
    for words in (
        "detect",
        "yolov8",
        "letterbox",
        "at frame 4",
        "fps, p95",
        "p99",
        "0 dropped",
        "CPU",
        "model ",
    ):
        assert words in finished.stderr


def test_two_sources_give_one_file_of_lines_and_a_video_each(model, tmp_path):
    videos = [write_video(tmp_path / f"{count}.mp4", moving_square(count)) for count in (3, 5)]
    summary = clinfer_json(
        "stream", model, *videos, "-o", "lines.jsonl", "--annotate", "seen.mp4", cwd=tmp_path
    )
    assert summary["frames"] == 8 and summary["chosen"]["task"].startswith("detect")
    lines = [*map(json.loads, (tmp_path / "lines.jsonl").read_text().splitlines())]
    assert columns(line for line in lines if line["source"] == str(videos[1])) == [0, 1, 2, 3, 4]
    assert [len(frames_of(tmp_path / f"seen-{number}.mp4")) for number in (1, 2)] == [3, 5]
    time, picture = frames_of(tmp_path / "seen-2.mp4")[4]
    assert time == pytest.approx(4 / RATE)
    assert picture[20:32, 128:160].mean() > 30 > picture[20:32, :96].mean()  # the caption


def test_raw_frames_come_on_standard_input(model):
    pictures = [av.VideoFrame.from_ndarray(picture, "rgb24") for picture in moving_square(3)]
    data = np.stack(
        [picture.reformat(format="nv12", dst_colorspace="ITU709").to_ndarray() for picture in pictures]
    )
    process = start(
        model,
        "-",
        "--frame-size",
        "256x128",
        "--format",
        "nv12",
        "--matrix",
        "bt709",
        "--threshold",
        0.97,
        "-o",
        "-",
    )
    output, errors = process.communicate(data.tobytes() + b"rest", timeout=600)
    assert columns(map(json.loads, output.splitlines())) == [0, 1, 2]
    assert b"The last frame has 4 of 49,152 bytes" in errors


def test_ctrl_c_ends_a_cameras_run_with_a_playable_video_and_no_password(model, tmp_path):
    with contextlib.closing(RtspCamera()) as camera:
        process = start(model, camera.address, "--annotate", tmp_path / "seen.mp4")
        try:
            first = b"".join(process.stdout.readline() for _ in range(3))
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 0 and b"p95" in errors
    assert b"rtsp://***@127.0.0.1" in first and b"hunter2" not in first + output + errors
    assert len(frames_of(tmp_path / "seen.mp4")) >= 3


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a stand-in V4L2 driver")
def test_a_webcam_may_be_unplugged_while_its_frames_are_in_use(model, tmp_path):
    driver = tmp_path / "webcam.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, Path(__file__).with_name("webcam.c")], check=True)
    arguments = "/dev/zero", "--max-frames", 7, "--annotate", tmp_path / "seen.mkv"
    summary = clinfer_json("stream", model, *arguments, LD_PRELOAD=driver, WEBCAM_FRAMES=3)
    assert summary["disconnected"] >= 2
    assert [line["detections"][0]["label"] for line in summary["results"]] == ["red"] * 7


def test_no_input_is_overwritten_and_a_forgotten_model_shows_no_password(model, tmp_path):
    video = write_video(tmp_path / "a.mp4", moving_square(2))
    before = video.read_bytes()
    os.link(video, tmp_path / "b.mp4")
    assert (
        "would overwrite"
        in clinfer("stream", model, video, "--annotate", tmp_path / "b.mp4", status=1).stderr
    )
    assert video.read_bytes() == before
    errors = clinfer("stream", "rtsp://admin:hunter2@127.0.0.1/a", video, status=1).stderr
    assert "Name the model" in errors and "hunter2" not in errors
