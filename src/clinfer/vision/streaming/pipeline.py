"""Sources to decisions, with decoding, upload and compute all under way at once."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.runtime.faults import PlanReplaced, retrying
from clinfer.vision.checks import check_number
from clinfer.vision.frames.frame import Frame
from clinfer.vision.frames.images import is_pillow_image
from clinfer.vision.postprocessing.base import NotFinite, Postprocess
from clinfer.vision.postprocessing.results import Result
from clinfer.vision.power.adaptive import AdaptiveSession
from clinfer.vision.power.meter import PowerMeter
from clinfer.vision.preprocessing.placement import Placement
from clinfer.vision.preprocessing.ports import find_image_port
from clinfer.vision.preprocessing.preprocess import Preprocess, Staged
from clinfer.vision.sources.base import Item, Problem, Source, from_iterable, is_picture
from clinfer.vision.sources.opening import open_source
from clinfer.vision.streaming.intake import Intake, Job, Trouble
from clinfer.vision.streaming.options import OPTIONS, TaskOptions
from clinfer.vision.streaming.statistics import Report, Tally
from clinfer.vision.streaming.task import Task, choose_task

_log = logging.getLogger("clinfer.vision")
_PATIENCE = 0.1  # seconds between looks at whether to stop
_QUICK = 0.008  # seconds; behind a slower frame than this, a live one would only grow stale on the device
_SAMPLE_SECONDS, _SAMPLE_FRAMES = 1.0, 16  # the least between two frames whose stages are timed


@dataclass(frozen=True)
class _Running:
    job: Job
    feeds: Mapping[str, Any]
    started: float
    finish: Callable[[], Any]
    placement: Placement | None


class Pipeline:
    """Iterate over it for each Result, or call `run`. It runs once."""

    def __init__(
        self,
        session: InferenceSession | AdaptiveSession,
        *sources: Any,
        prepare: Preprocess | None = None,
        postprocess: Postprocess[Any] | None = None,
        on_result: Callable[[Result], object] | None = None,
        on_problem: Callable[[str, int, Problem], object] | None = None,
        fps: float | None = None,
        **options: Any,
    ) -> None:
        """
        sources: addresses as `open_source` takes them, Sources, or iterables of Frames, arrays or feed dicts.
        prepare, postprocess: by default worked out from the model. `chosen` tells how.
        on_result: called with each Result, on the thread that runs the pipeline.
        on_problem: called with a source's name, a frame's index and the Problem. By default it is logged.
        fps: the most frames a second to take from each source.
        options: task, layout, labels, config, preset, threshold, iou, relative_boxes, max_detections, top_k,
            activation, classes, or Preprocess's options.
        """
        if unknown := options.keys() - OPTIONS:
            raise ClinferError(
                f"Pipeline has no option {min(unknown)!r}. It can choose: {', '.join(OPTIONS)}."
            )
        if fps is not None:
            check_number("fps", fps, 1e-3)
        self._adaptive = session if isinstance(session, AdaptiveSession) else None
        sessions = [session.frugal, session.fast] if isinstance(session, AdaptiveSession) else [session]
        for each in sessions:
            context = engine_of(each).link.context
            if any(part is not None and part.link.context is not context for part in (prepare, postprocess)):
                raise ClinferError(
                    "prepare and postprocess serve one device. Give their options to Pipeline instead."
                )
        self.sources = as_sources(sources)
        self._tasks = {
            each: choose_task(each, TaskOptions(**options), prepare, postprocess) for each in sessions
        }
        self._first = self._tasks[sessions[0]]
        if not all(source.may_be_prepared for source in self.sources):
            self._first.check_takes_pictures()
        self.prepare, self.postprocess = self._first.prepare, self._first.postprocess
        self.chosen = self._first.chosen | {"device": ", or ".join(each.device.name for each in sessions)}
        self._on_result, self._on_problem, self._fps = on_result, on_problem or _log_problem, fps
        self._meter = None if self._adaptive else PowerMeter(sessions[0].device)
        self._stop, self._tally, self._has_run = threading.Event(), Tally(), False
        self._last_done = self._last_seconds = self._next_sample = 0.0
        self._frames_to_sample = 1
        for task in self._tasks.values():
            _warm_up(task)

    def run(self) -> Report:
        """Until the sources end or `stop` is called."""
        for _ in self:
            pass
        return self.report()

    def stop(self) -> None:
        """From any thread, a callback or a signal handler. No further Result is given."""
        self._stop.set()

    def report(self) -> Report:
        """The figures so far."""
        if self._adaptive:
            return self._tally.report(self._adaptive.power())
        return self._tally.report((self._meter.report(),) if self._meter else ())

    def __iter__(self) -> Iterator[Result]:
        if self._has_run:
            raise ClinferError("This Pipeline has run. Make another.")
        if self._meter:
            self._meter.resume()
        self._has_run, self._tally = True, Tally()
        intake = Intake(self.sources, self._stage, self._fps, self._tally, self._stop)
        running: deque[_Running] = deque()
        try:
            while not self._stop.is_set() and (running or not intake.is_exhausted):
                taken = intake.take(0 if running else _PATIENCE) if self._has_room(running) else None
                if isinstance(taken, Trouble):
                    self._on_problem(taken.source.name, taken.index, taken.problem)
                elif taken is not None:
                    running.append(self._submit(taken, is_alone=not running))
                elif running:
                    result = self._collect(running[0])
                    running.popleft()
                    if result is None:
                        continue
                    if self._on_result:
                        self._on_result(result)
                    yield result
            if intake.failure is not None:
                raise intake.failure
        finally:
            self._tally.end()
            if self._meter:
                self._meter.pause()
            for task in self._tasks.values():  # the device may still be reading frames in place
                engine_of(task.session).link.wait()
            intake.close()

    def _has_room(self, running: deque[_Running]) -> bool:
        """A second frame on the device hides the host's work. It waits when the stages are to be timed."""
        if len(running) != 1:
            return not running
        return not self._wants_sample() and (self._last_seconds < _QUICK or not running[0].job.source.is_live)

    def _wants_sample(self) -> bool:
        return self._frames_to_sample <= 0 and time.perf_counter() >= self._next_sample

    def _stage(self, item: Item) -> tuple[Task, Staged | dict[str, Any]]:
        """On the source's thread, which may write over the item once this returns."""
        task = self._tasks[self._adaptive.active] if self._adaptive else self._first
        data = _as_frame_or_feeds(item.data, task)
        if not isinstance(data, Frame):
            return task, data
        if task.prepare is None:
            find_image_port(task.session)  # says what is wrong with the inputs, if it can
            raise ClinferError(
                "The model's input has no batch axis and may not be a picture. If it is, give its size."
            )
        task.check_takes_pictures()
        if task.prepare.uploader.reads_in_place and not item.is_ours:
            data = data.copy()
        return task, task.prepare.stage(data, ahead=True)

    def _submit(self, job: Job, *, is_alone: bool) -> _Running:
        task, payload, started = job.task, job.payload, time.perf_counter()
        self._tally.time("queue", started - job.queued)
        is_timed, marks = is_alone and self._wants_sample(), [started]
        self._frames_to_sample -= 1
        if is_timed:
            self._frames_to_sample, self._next_sample = _SAMPLE_FRAMES, started + _SAMPLE_SECONDS

        def ended(stage: str) -> None:
            if is_timed:
                engine_of(task.session).link.wait()
                marks.append(time.perf_counter())
                self._tally.time(stage, marks[-1] - marks[-2])

        feeds, placement = payload, None
        try:
            if isinstance(payload, Staged) and task.prepare:
                placement = payload.placement
                feeds = task.feeds(task.prepare.apply(payload), placement.target)
                ended("preprocess")
            elif task.prepare and isinstance(payload, dict):
                placement = task.prepare.in_place(payload)
            assert isinstance(feeds, dict)
            outputs = task.session.run_on_device(None, feeds)
            ended("model")
            finish = task.postprocess.start(outputs, placement)
            ended("postprocess")
        except BaseException:
            engine_of(task.session).link.wait()  # before the frame's memory goes
            raise
        return _Running(job, feeds, started, finish, placement)

    def _collect(self, running: _Running) -> Result | None:
        job, decision, failure = running.job, None, ""
        try:
            try:
                decision = running.finish()
            except PlanReplaced:
                decision = _decide(job.task, running.feeds, running.placement)
        except NotFinite as error:
            failure = str(error)
        done = time.perf_counter()
        self._last_seconds, self._last_done = done - max(running.started, self._last_done), done
        if self._adaptive:
            self._adaptive.record(job.task.session, self._last_seconds, running.feeds)
        elif self._meter:
            self._meter.count_frame()
        frame = job.payload.frame if isinstance(job.payload, Staged) else None
        name, item, latency = job.source.name, job.item, done - job.arrived
        result = Result(name, job.index, item.time, decision, 1e3 * latency, frame, item.origin)
        if failure:
            self._tally.count("undecided")
            self._on_problem(name, job.index, Problem("undecided", failure, result))
            return None
        self._tally.time("latency", latency)
        return result


def as_sources(given: Sequence[Any]) -> tuple[Source, ...]:
    named = str | os.PathLike | Source
    if len(given) == 1 and isinstance(given[0], list | tuple) and given[0]:
        given = given[0] if all(isinstance(item, named | Iterator) for item in given[0]) else given
    if not given:
        raise ClinferError(
            "A Pipeline needs a source: a file, a folder, a camera, an address or an iterator."
        )
    sources: dict[str, Source] = {}
    for item in given:
        if not isinstance(item, named | Iterable):
            raise ClinferError(
                f"A {type(item).__name__} is no source. Give an address, or an iterable of frames."
            )
        if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((3,), (4,)):
            raise ClinferError("This source is one picture, and its rows are no frames. Put it in a list.")
        if not isinstance(item, Source):
            item = open_source(item) if isinstance(item, str | os.PathLike) else from_iterable(item)
        name = f"{item.name} ({len(sources) + 1})" if item.name in sources else item.name
        sources[name] = dataclasses.replace(item, name=name)
    return tuple(sources.values())


def _as_frame_or_feeds(data: Any, task: Task) -> Frame | dict[str, Any]:
    if isinstance(data, Frame):
        return data
    if isinstance(data, Mapping):
        return {name: np.array(array) for name, array in data.items()}
    if is_pillow_image(data):
        return Frame(data)
    if not (hasattr(data, "__array__") or isinstance(data, list | tuple)):
        raise ClinferError(
            f"A source gave a {type(data).__name__}. It may give Frames, arrays, or dicts of arrays."
        )
    is_plain, data = isinstance(data, list | tuple), np.asarray(data)
    if task.prepare and is_picture(data):
        return Frame(data, "grey" if data.ndim == 2 else {1: "grey", 4: "rgba"}.get(data.shape[2], "rgb"))
    port = task.session.get_inputs()[0]
    batch = data[None] if data.ndim == len(port.shape) - 1 else data
    return {port.name: batch.tolist() if is_plain else np.array(batch)}  # a list takes the input's type


def _warm_up(task: Task) -> None:
    """Builds the kernels, and finds a wrong layout or wrong labels, before a camera is kept waiting."""
    if task.prepare:
        frame = Frame(np.zeros((*task.prepare.size, 3), np.uint8))
        placement = task.prepare.placement(frame)
        with contextlib.suppress(NotFinite):  # a blank picture may well be divided by its own contrast
            _decide(task, task.feeds(task.prepare(frame), placement.target), placement)


def _decide(task: Task, feeds: Mapping[str, Any], placement: Placement | None) -> Any:
    return retrying(lambda: task.postprocess(task.session.run_on_device(None, feeds), placement))


def _log_problem(source: str, index: int, problem: Problem) -> None:
    _log.warning("%s, at frame %d: %s", source, index, problem.message)
