"""Which files a stream's log and videos may replace."""

import contextlib
import json

import pytest

from clinfer import ClinferError
from clinfer.outputs import check_output
from clinfer.vision import Pipeline, from_iterable, open_source
from clinfer.vision.streaming.annotate import VideoWriter
from clinfer.vision.streaming.outputs import Log, video_kind
from tests.vision.cameras import moving_square, write_video

CAMERA = from_iterable([], name="camera", live=True)


def write_log(path, source, frame):
    log = Log(path, [source])
    check_output(path, log.kind)
    with log.open() as file:
        print(json.dumps(log.with_path({"version": 1, "source": source.name, "frame": frame})), file=file)


def frames_in(path):
    return [json.loads(line)["frame"] for line in path.read_text().splitlines()]


@pytest.fixture
def video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4", moving_square(2))
    return open_source("a.mp4")


@pytest.mark.parametrize("content", [b"my notes\n", b'{"version": 1}\n', b"\n\nnotes", b"\x08\xff\x00"])
def test_a_file_that_is_no_log_is_neither_replaced_nor_added_to(tmp_path, video, content):
    (path := tmp_path / "mine").write_bytes(content)
    for source in CAMERA, video:
        with pytest.raises(ClinferError, match="is not a log"):
            write_log(path, source, 0)
    assert path.read_bytes() == content


def test_a_video_is_known_by_its_file_and_not_by_its_name(tmp_path, monkeypatch, video):
    write_log(log := tmp_path / "log", video, 1)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    write_video("a.mp4", moving_square(1))
    with pytest.raises(ClinferError, match="same sources"):
        write_log(log, open_source("a.mp4"), 2)
    write_log(log, open_source("../a.mp4"), 3)
    assert frames_in(log) == [3]


def test_a_log_that_a_camera_has_added_to_is_never_replaced(tmp_path, video):
    write_log(log := tmp_path / "log", video, 1)
    write_log(log, CAMERA, 2)
    with pytest.raises(ClinferError, match="same sources"):
        write_log(log, video, 3)
    assert frames_in(log) == [1, 2]


def test_a_line_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    whole, cut = '{"version": 1, "source": "camera", "frame": 0}', '{"version": 1, "sour'
    (log := tmp_path / "log").write_text(f"{whole}\n{cut}")
    write_log(log, CAMERA, 0)
    assert log.read_text().splitlines() == [whole, cut, whole]


def test_a_log_without_paths_is_known_by_its_sources_names(tmp_path, video):
    (log := tmp_path / "log").write_text('{"version": 1, "source": "a.mp4", "frame": 0, "detections": []}\n')
    write_log(log, video, 7)
    assert frames_in(log) == [7]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".mov", ".avi", ".webm"])
def test_each_kind_of_video_remembers_its_source(detector, tmp_path, video, suffix):
    path = tmp_path / f"seen{suffix}"
    with contextlib.closing(VideoWriter({video: path})) as writer:
        Pipeline(detector, video, on_result=writer.write).run()
    assert video_kind(video).recognises(path) and not video_kind(CAMERA).recognises(path)
