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
from PIL import Image

from tests.cli.program import clinfer, clinfer_json
from tests.vision.cameras import RATE, RtspCamera, moving_square, write_video
from tests.vision.models import cell_detector, colour_classifier, detector_blind_in_the_dark, scene


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    onnx.save(cell_detector(), path := tmp_path_factory.mktemp("stream") / "cells.onnx")
    return path


def start(*arguments):
    command = [sys.executable, "-m", "clinfer", "stream", *map(str, arguments), "--device", "cpu"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def columns(lines):
    return [found["box"][0] / 32 for line in lines for found in line["detections"]]


def lines_in(path):
    return [*map(json.loads, path.read_text().splitlines())]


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
    lines = lines_in(tmp_path / "lines.jsonl")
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


def test_a_restarted_camera_adds_to_its_log_and_keeps_its_video(model, tmp_path):
    log, arguments = tmp_path / "log", ("--max-frames", 2, "-o", "log", "--annotate", "seen.mp4")
    with contextlib.closing(RtspCamera()) as camera:
        first = clinfer("stream", model, "env:CAMERA", *arguments, cwd=tmp_path, CAMERA=camera.address)
        video = (tmp_path / "seen.mp4").read_bytes()
        camera.column = 5
        (tmp_path / "address").write_text(camera.address)
        second = clinfer("stream", model, "@address", *arguments, cwd=tmp_path)
    assert columns(lines_in(log)) == [0, 0, 5, 5]
    assert (tmp_path / "seen.mp4").read_bytes() == video and len(frames_of(tmp_path / "seen.2.mp4")) == 2
    assert "hunter2" not in first.stderr + second.stderr + log.read_text()


def test_a_videos_outputs_are_replaced_only_by_a_good_run_of_the_same_video(model, tmp_path):
    def stream(video, *outputs, status=0):
        return clinfer("stream", model, video, *outputs, cwd=tmp_path, status=status).stderr

    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != "a.mp4"}

    outputs = "-o", "log", "--annotate", "seen.mp4"
    write_video(tmp_path / "b.mp4", moving_square(1))
    for count in 3, 2:
        write_video(tmp_path / "a.mp4", moving_square(count))
        stream("a.mp4", *outputs)
        assert len(lines_in(tmp_path / "log")) == len(frames_of(tmp_path / "seen.mp4")) == count
    before = contents()
    assert "not a log of the same sources" in stream("b.mp4", *outputs[:2], status=1)
    assert "not an annotated video" in stream("b.mp4", *outputs[2:], status=1)
    assert "not an annotated video" in stream("a.mp4", "--annotate", "b.mp4", status=1)
    write_video(tmp_path / "a.mp4", moving_square(2), spoil=[0, 1])
    stream("a.mp4", *outputs, status=1)
    assert contents() == before


def test_a_frame_with_nan_gets_a_line_with_its_problem_and_no_detections(tmp_path):
    onnx.save(detector_blind_in_the_dark(), tmp_path / "a.onnx")
    write_video(tmp_path / "a.mp4", [scene(), np.zeros_like(scene()), scene()])
    summary = clinfer_json("stream", "a.onnx", "a.mp4", cwd=tmp_path)
    lines = summary["results"]
    assert [(line["frame"], "detections" in line) for line in lines] == [(0, True), (1, False), (2, True)]
    assert "NaN" in lines[1]["problem"] and summary["undecided"] == 1


def test_a_classifier_runs_once_its_scaling_is_known(tmp_path):
    onnx.save(colour_classifier(), tmp_path / "a.onnx")
    Image.new("RGB", (16, 16), (0, 51, 0)).save(tmp_path / "a.png")
    arguments = "stream", "a.onnx", "a.png", "-o", "log"
    assert "--preset" in clinfer(*arguments, cwd=tmp_path, status=1).stderr
    assert not (tmp_path / "log").exists()
    clinfer(*arguments, "--preset", "0-1", "--activation", "none", cwd=tmp_path)
    assert lines_in(tmp_path / "log")[0]["classes"][0] == {"class": 1, "label": "green", "score": 2}
