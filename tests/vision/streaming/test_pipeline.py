import itertools
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import clinfer
from clinfer import ClinferError
from clinfer.vision import Frame, Pipeline, Preprocess, TopK, from_iterable
from tests.vision.cameras import moving_square, write_video
from tests.vision.models import cell_detector, column_of, detector_blind_in_the_dark, model_from, scene


def test_every_frame_comes_back_in_order_with_boxes_in_its_own_pixels(device):
    results = list(Pipeline(clinfer.InferenceSession(cell_detector(), device=device), moving_square(20)))
    assert [(result.index, column_of(result)) for result in results] == [(n, n % 8) for n in range(20)]
    assert results[0].decision.labels == ["red"]


@pytest.mark.parametrize(
    "memory",
    [{}, {"wraps_host_pointers": False}, {"shares_host_memory": False}],
    ids=["in place", "mapped", "card"],
)
def test_sources_that_reuse_one_buffer_run_together_and_nothing_is_mixed_up(cpu_device, memory):
    def camera(colour):
        buffer = scene()
        for number in range(30):
            buffer[:] = scene(number % 8, colour)
            yield buffer

    device = cpu_device.restricted(replace(cpu_device.capabilities, **memory))
    seen = {}
    for result in Pipeline(clinfer.InferenceSession(cell_detector(), device=device), *map(camera, range(3))):
        seen.setdefault(result.source, []).append((*result.decision.classes, column_of(result)))
    assert sorted(seen.values()) == [[(colour, number % 8) for number in range(30)] for colour in range(3)]


def test_a_frame_costs_one_upload_and_one_small_download(detector):
    results = Pipeline(detector, moving_square(12), max_detections=5)
    before = detector.stats
    assert len(list(results)) == 12
    after = detector.stats
    assert after.bytes_to_device - before.bytes_to_device < 13 * scene().nbytes
    assert after.bytes_from_device - before.bytes_from_device == 12 * 4 * (1 + 6 * 5)
    assert after.kernels_built == before.kernels_built


def test_a_live_source_drops_its_oldest_frames_while_the_caller_is_busy(detector):
    is_busy, has_played = threading.Event(), threading.Event()

    def camera():
        yield scene(0)
        is_busy.wait(300)
        yield from moving_square(8)[1:]
        has_played.set()

    pipeline = Pipeline(detector, from_iterable(camera(), live=True))
    seen = []
    for result in pipeline:
        seen.append((result.index, column_of(result)))
        is_busy.set()
        has_played.wait(300)
    assert seen == [(0, 0), (7, 7)]
    assert pipeline.report().dropped == 6


def test_a_file_waits_for_a_slow_caller_and_is_not_read_far_ahead(detector):
    seen, leads = [], []

    def frames():
        for number in range(20):
            leads.append(number - len(seen))
            yield scene()

    def note(result):
        time.sleep(0.005)  # lets a reader that nothing holds back run ahead
        seen.append(result.index)

    (pipeline := Pipeline(detector, frames(), on_result=note)).run()
    assert seen == list(range(20))
    assert max(leads) <= 3  # two on the device, and one queued
    assert pipeline.report().dropped == 0


def test_a_corrupt_frame_is_reported_and_keeps_its_place_in_the_count(detector, tmp_path):
    video, problems = write_video(tmp_path / "a.mkv", moving_square(8), spoil=[3, 6]), []
    pipeline = Pipeline(
        detector, video, on_problem=lambda _, index, problem: problems.append((index, problem.kind))
    )
    assert [(result.index, column_of(result)) for result in pipeline] == [(n, n) for n in (0, 1, 2, 4, 5, 7)]
    assert problems == [(3, "corrupt"), (6, "corrupt")]
    assert pipeline.report().corrupt == 2


def test_a_frame_for_which_the_model_gives_nan_has_a_problem_and_no_result(cpu_device):
    session, problems = clinfer.InferenceSession(detector_blind_in_the_dark(), device=cpu_device), []
    pictures = [scene(1), np.zeros_like(scene()), scene(3)]
    pipeline = Pipeline(session, pictures, on_problem=lambda *said: problems.append(said[1:]))
    assert [(result.index, column_of(result)) for result in pipeline] == [(0, 1), (2, 3)]
    assert [(index, problem.kind) for index, problem in problems] == [(1, "undecided")]
    assert (pipeline.report().frames, pipeline.report().undecided) == (2, 1)


def test_a_frame_rate_thins_a_video_by_its_own_clock(detector, tmp_path):
    pipeline = Pipeline(detector, write_video(tmp_path / "a.mp4", moving_square(25)), fps=5)
    assert [result.index for result in pipeline] == [0, 5, 10, 15, 20]
    assert pipeline.report().thinned == 20


def test_the_report_has_latencies_and_the_time_of_each_stage(detector):
    report = Pipeline(detector, moving_square(5)).run()
    assert report.frames == 5 and report.fps == pytest.approx(5 / report.seconds)
    assert 0 < report.latency_ms["p50"] <= report.latency_ms["p95"] <= report.latency_ms["p99"]
    assert list(report.stage_ms) == ["decode", "upload", "queue", "preprocess", "model", "postprocess"]
    assert report.cpu_cores > 0 and report.power[0].frames == 5


def test_sensor_windows_reach_a_callback_as_the_models_outputs(cpu_device):
    model = model_from("(float[1,3,50] x) => (float[1,3] y) { y = ReduceMax<axes=[2], keepdims=0>(x) }")
    windows, seen = np.random.default_rng(0).random((6, 3, 50), np.float32), []
    session = clinfer.InferenceSession(model, device=cpu_device)
    Pipeline(session, iter(windows), on_result=lambda result: seen.append(result.decision["y"][0])).run()
    np.testing.assert_array_equal(seen, windows.max(2))
    named = Pipeline(session, ({"x": window[None]} for window in windows), labels=["a", "b", "c"], top_k=1)
    assert [result.decision.labels[0] for result in named] == ["abc"[n] for n in windows.max(2).argmax(1)]


def test_a_window_may_be_a_list_and_a_picture_pillows(cpu_device, detector):
    session = clinfer.InferenceSession(
        model_from("(float[1,2] x) => (float[1,2] y) { y = Neg(x) }"), device=cpu_device
    )
    assert [result.decision["y"].tolist() for result in Pipeline(session, [[1.5, 2], (3, 4)])] == [
        [[-1.5, -2]],
        [[-3, -4]],
    ]
    pictures = [Image.fromarray(scene(3)).convert(mode) for mode in ("P", "CMYK", "RGBA")]
    assert [*map(column_of, Pipeline(detector, pictures))] == [3] * 3


def test_an_input_that_the_caller_prepared_gives_boxes_in_its_own_pixels(detector):
    planes = np.zeros((3, 64, 64), np.float32)
    planes[1, 8:16, 40:48] = 1
    (result,) = Pipeline(detector, [planes])
    assert (result.decision.labels, result.decision.boxes.tolist()) == (["green"], [[40, 8, 48, 16]])


def test_ones_own_preprocessing_and_postprocessing_are_used(classifier):
    parts = {"prepare": Preprocess(classifier, order="bgr"), "postprocess": TopK(classifier, 1)}
    (result,) = Pipeline(classifier, [Frame(scene(colour=0))], **parts)
    assert result.decision.classes.tolist() == [2]
    with pytest.raises(ClinferError, match="threshold would have no effect"):
        Pipeline(classifier, [scene()], threshold=0.5, **parts)


def test_stopping_or_leaving_early_ends_an_endless_source(detector):
    before = set(threading.enumerate())
    pipeline = Pipeline(detector, itertools.repeat(scene()), on_result=lambda _: pipeline.stop())
    assert pipeline.run().frames == 1
    for _ in Pipeline(detector, itertools.repeat(scene())):
        break
    for thread in {thread for thread in threading.enumerate() if thread.name == "clinfer-source"} - before:
        thread.join(300)
        assert not thread.is_alive()
    with pytest.raises(ClinferError, match="has run"):
        pipeline.run()


def test_a_sources_error_reaches_the_caller_after_its_good_frames(detector):
    def failing():
        yield from moving_square(3)
        raise ZeroDivisionError

    seen = []
    with pytest.raises(ZeroDivisionError):
        Pipeline(detector, failing(), on_result=seen.append).run()
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "needs a source"),
        ([3], {}, "int is no source"),
        ([scene()], {}, "one picture"),
        ([[3.5]], {}, "gave a float"),
        (["nowhere.mp4"], {}, "no file, folder or camera at 'nowhere.mp4'"),
        ([[scene()]], {"treshold": 0.5}, "no option 'treshold'"),
        ([[scene()]], {"fps": 0}, "fps is 0"),
        ([[scene()]], {"top_k": 3}, "top_k means nothing to the task 'detect'"),
        ([[scene()]], {"classes": ["cat"]}, "no class 'cat'"),
    ],
)
def test_mistakes_are_named(detector, sources, options, message):
    with pytest.raises(ClinferError, match=message):
        Pipeline(detector, *sources, **options).run()


def test_a_frame_that_could_not_be_read_is_skipped_and_keeps_its_number(detector):
    problems = []
    pipeline = Pipeline(detector, [scene(), None, scene()], on_problem=lambda *said: problems.append(said[1]))
    assert ([result.index for result in pipeline], problems) == ([0, 2], [1])
