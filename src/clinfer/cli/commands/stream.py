"""`clinfer stream`"""

import contextlib
import dataclasses
import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from clinfer.cli import options
from clinfer.cli.printing import print_json
from clinfer.errors import ClinferError
from clinfer.readable import printable

if TYPE_CHECKING:
    from clinfer.vision import Pipeline
    from clinfer.vision.sources.base import Problem
    from clinfer.vision.streaming.annotate import VideoWriter
    from clinfer.vision.streaming.outputs import Log
    from clinfer.vision.streaming.statistics import Report

_STATUS_SECONDS = 1.0
_LOG_SECONDS = 30.0  # where standard error is no terminal


def command(
    context: typer.Context,
    model: options.Model,
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Videos, images, folders, ROS bags, /dev/videoN, rtsp://…, or - for raw frames. "
            "env:NAME and @FILE stand for the address that they hold."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the JSON lines here. A live source adds to its log."),
    ] = None,
    annotate: Annotated[
        Path | None, typer.Option(help="Also write a video with the decisions drawn in.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="classify, detect, segment or raw.")] = None,
    layout: Annotated[
        str | None, typer.Option(help="yolov5, yolov8, nms-free, yolo-nas, detr, detr-sigmoid or rt-detr.")
    ] = None,
    relative_boxes: Annotated[
        bool | None, typer.Option(help="The model's boxes run from 0 to 1, not in its input's pixels.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="Class names: one a line, CSV, JSON or YAML.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The score to pass.")] = None,
    iou: Annotated[float | None, typer.Option(help="The overlap past which the weaker box goes.")] = None,
    classes: Annotated[
        str | None, typer.Option(help="Keep only these: labels or numbers, with commas.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="How many classes to give. [default: 5]")] = None,
    activation: Annotated[
        str | None, typer.Option(help="For a classifier: softmax, sigmoid or none. [default: by its graph]")
    ] = None,
    max_detections: Annotated[int | None, typer.Option(help="The most boxes a frame. [default: 300]")] = None,
    config: Annotated[
        str | None, typer.Option(help="A preprocessor_config.json, or hf://owner/repo.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="How pixels are scaled: imagenet, inception, 0-1, 0-255 or caffe.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The input's size, if the model leaves it open.")
    ] = None,
    fit: Annotated[str | None, typer.Option(help="stretch, crop, letterbox or aspect.")] = None,
    crop_fraction: Annotated[
        float | None, typer.Option(help="The share of the short side that a crop keeps.")
    ] = None,
    filter: Annotated[str | None, typer.Option(help="nearest, bilinear, bicubic or area.")] = None,
    antialias: Annotated[bool | None, typer.Option(help="Resize as Pillow does, or as OpenCV does.")] = None,
    order: Annotated[str | None, typer.Option(help="The model's channels: rgb or bgr.")] = None,
    scale: Annotated[float | None, typer.Option(help="What grey levels are multiplied by.")] = None,
    mean: Annotated[
        str | None, typer.Option(help="What is then subtracted: one number, or three with commas.")
    ] = None,
    std: Annotated[str | None, typer.Option(help="What they are then divided by.")] = None,
    fps: Annotated[
        float | None, typer.Option(help="The most frames a second to take from each source.")
    ] = None,
    max_frames: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    frame_size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Of raw frames, or to ask a camera for.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="Of raw frames or a camera: rgb, nv12, yuyv, mjpeg…")
    ] = None,
    matrix: Annotated[str, typer.Option(help="Of raw YUV frames: bt601, bt709 or bt2020.")] = "bt601",
    range: Annotated[str, typer.Option(help="Of raw YUV frames: limited or full.")] = "limited",
    topic: Annotated[str | None, typer.Option(help="The topic to read from a bag.")] = None,
    live: Annotated[
        bool | None, typer.Option(help="Drop frames rather than lag. [default: cameras and streams]")
    ] = None,
    hardware_decoding: Annotated[bool, typer.Option(help="Where there is any.")] = True,
    device: options.Device = "auto",
    frugal: Annotated[
        str | None, typer.Option(help="A second device, used while it keeps to --budget-ms.")
    ] = None,
    budget_ms: Annotated[
        float | None, typer.Option(help="The time a frame may take on the frugal device.")
    ] = None,
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    as_json: options.Json = False,
) -> None:
    """Run a vision model over videos, cameras and images, and write a line of JSON for each frame."""
    from clinfer import InferenceSession, vision
    from clinfer.outputs import check_outputs
    from clinfer.vision.sources.passwords import without_password
    from clinfer.vision.streaming.annotate import VideoWriter, check_video_name
    from clinfer.vision.streaming.options import TaskOptions
    from clinfer.vision.streaming.outputs import Log, video_kind, video_paths, writing
    from clinfer.vision.streaming.pipeline import as_sources

    if (frugal is None) != (budget_ms is None):
        raise ClinferError("--frugal and --budget-ms go together.")
    if sources.count("-") > 1:
        raise ClinferError("Standard input can be only one of the sources.")
    if re.match(r"(?!hf:)[\w+.-]+://", model):
        raise ClinferError(f"'{without_password(model)}' is no model file. Name the model, then the sources.")
    if annotate:
        check_video_name(annotate)
    choices: dict[str, Any] = options.fields_given(context, TaskOptions) | {
        "classes": None if classes is None else [name.strip() for name in classes.split(",")],
        "size": _size("--size", size),
        "mean": _numbers("--mean", mean),
        "std": _numbers("--std", std),
    }
    raw: dict[str, Any] = {"size": _size("--frame-size", frame_size), "matrix": matrix, "range": range}
    raw |= {"format": format, "topic": topic, "hardware": hardware_decoding, "live": live}
    opened = as_sources([vision.open_source(name, **raw) for name in sources])
    log = None if output is None or output == Path("-") else Log(output, opened)
    videos = dict(zip(opened, video_paths(annotate, opened), strict=True)) if annotate else {}
    targets = {f"--annotate for {source.name}": (path, video_kind(source)) for source, path in videos.items()}
    inputs = [model, labels, config, *(source.recording for source in opened)]
    check_outputs(targets | ({"--output": (log.path, log.kind)} if log else {}), inputs)
    opening: dict[str, Any] = {"precision": precision, "fallback": fallback, "wait": "sleep"}
    session = (
        InferenceSession(model, device=device, **opening)
        if budget_ms is None
        else vision.AdaptiveSession(
            model, budget_ms=budget_ms, frugal=frugal, fast=device, on_switch=_say, **opening
        )
    )
    lines = _Lines(log, as_json, max_frames)
    pipeline = vision.Pipeline(session, *opened, fps=fps, on_problem=lines.note_problem, **choices)
    for subject, choice in pipeline.chosen.items():
        _say(f"{subject + ':':16}{choice}")
    for path in videos.values():
        _say(f"{'video:':16}{path}")

    with contextlib.ExitStack() as stack:
        drafts = {
            source: stack.enter_context(writing(path, video_kind(source))) for source, path in videos.items()
        }
        stack.enter_context(lines.writing(pipeline))
        video = stack.enter_context(contextlib.closing(VideoWriter(drafts, fps))) if drafts else None
        stack.enter_context(_stopping_on_signals(pipeline))
        _run(pipeline, lines, video)
        report = pipeline.report()
        if as_json:
            summary = {"version": 1, "chosen": pipeline.chosen, **dataclasses.asdict(report)}
            print_json(summary if log else summary | {"results": lines.kept})
        else:
            _say(_summary(report))
        if not report.frames and (report.undecided or report.corrupt):  # earlier outputs then stay
            raise ClinferError("No frame gave a decision." if report.undecided else "No frame could be read.")


class _Lines:
    """A frame's line goes to the log, to standard output, or into the one object of --json."""

    def __init__(self, log: "Log | None", as_json: bool, max_frames: int | None) -> None:
        self.file: TextIO | None = None if as_json else sys.stdout
        self.kept: list[dict[str, Any]] = []
        self._log, self._max_frames, self._count = log, max_frames, 0

    @contextlib.contextmanager
    def writing(self, pipeline: "Pipeline") -> Iterator[None]:
        self._pipeline = pipeline
        with self._log.open() if self._log else contextlib.nullcontext(self.file) as self.file:
            yield

    def add(self, line: dict[str, Any]) -> None:
        if self.file:
            print(json.dumps(self._log.with_path(line) if self._log else line), file=self.file, flush=True)
        else:
            self.kept.append(line)
        self._count += 1
        if self._count == self._max_frames:
            self._pipeline.stop()

    def note_problem(self, source: str, index: int, problem: "Problem") -> None:
        _say(f"{source}, at frame {index}: {problem.message}")
        if problem.result:
            self.add(problem.result.to_json() | {"problem": problem.message})


def _run(pipeline: "Pipeline", lines: _Lines, video: "VideoWriter | None") -> None:
    in_place = sys.stderr.isatty() and not (lines.file and lines.file.isatty())
    pause = _STATUS_SECONDS if in_place else _LOG_SECONDS
    next_status = time.monotonic() + pause
    for result in pipeline:
        lines.add(result.to_json())
        if video:
            video.write(result)
        if time.monotonic() > next_status:
            _say(_status(pipeline.report()), end="\r" if in_place else "\n")
            next_status = time.monotonic() + pause


@contextlib.contextmanager
def _stopping_on_signals(pipeline: "Pipeline") -> Iterator[None]:
    """The first Ctrl-C or SIGTERM ends the run in good order, so that the video is playable."""

    def stop(*_: object) -> None:
        restoring.close()
        pipeline.stop()

    with contextlib.ExitStack() as restoring:
        for number in (signal.SIGINT, signal.SIGTERM):
            restoring.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _say(text: object, end: str = "\n") -> None:
    clear_line = "\033[K" if sys.stderr.isatty() else ""
    print(clear_line + printable(text), end=end, file=sys.stderr, flush=True)


def _status(report: "Report") -> str:
    latency = "".join(
        f", {rank} {report.latency_ms[rank]:.1f} ms" for rank in ("p95", "p99") if report.frames
    )
    return (
        f"{report.frames} frames, {report.fps:.1f} fps{latency}, "
        f"{report.dropped} dropped, CPU {report.cpu_cores:.0%}"
    )


def _summary(report: "Report") -> str:
    stages = ", ".join(f"{stage} {taken:.2f}" for stage, taken in report.stage_ms.items())
    events = (
        f"{report.corrupt} corrupt, {report.undecided} undecided, {report.thinned} left out by --fps, "
        f"{report.disconnected} times disconnected"
    )
    return "\n".join(
        [_status(report), events, f"stages in ms: {stages or 'none ran'}", *map(str, report.power)]
    )


def _size(flag: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})(?:[x×X](\d{1,9}))?", text.strip())):
        raise ClinferError(f"{flag} '{text}' is not of the form WIDTHxHEIGHT, such as 1920x1080.")
    return int(found[2] or found[1]), int(found[1])


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ClinferError(f"{flag} '{text}' is not a number, or three with commas between.") from None
