"""Works out what a model is for and how to feed it, from its metadata, the files beside it and its shapes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.vision.checks import check_choice, checked_size
from clinfer.vision.model_files import file_beside, model_config
from clinfer.vision.postprocessing.base import Postprocess, Raw
from clinfer.vision.postprocessing.classify import TopK
from clinfer.vision.postprocessing.detect import Detect
from clinfer.vision.postprocessing.labels import labels_in, own_count, own_labels, parse_literal, read_labels
from clinfer.vision.postprocessing.layouts import declared_layout, guess_layout, holds_boxes
from clinfer.vision.postprocessing.segment import Segment
from clinfer.vision.preprocessing import hub_config, usual
from clinfer.vision.preprocessing.ports import ImagePort, find_image_port
from clinfer.vision.preprocessing.preprocess import Preprocess, overridden
from clinfer.vision.streaming.options import ONLY_FOR, PREPARING, TaskOptions

_TASKS = ("classify", "detect", "segment", "raw")
# Of Ultralytics' models that outline objects or find key points, the boxes are decoded.
_ULTRALYTICS_TASKS = {"classify": "classify", "detect": "detect", "segment": "detect", "pose": "detect"}
_TRIAL_SIDE = 224
_ABOUT_PICTURES = ("config", "preset", *PREPARING)
_UNSAID = (
    "Neither the model nor its files say how its pixels are scaled, and a guess would give plausible wrong "
    f"labels. Give --preset (in Python, preset=): {usual.PRESETS_IN_WORDS}. "
    "--mean and --std, or --config, will do too."
)


@dataclass(frozen=True)
class Task:
    session: InferenceSession
    prepare: Preprocess | None  # None for a model that takes no picture
    postprocess: Postprocess[Any]
    chosen: dict[str, str]  # each choice in words, and where it came from
    knows_scaling: bool = True  # if not, only inputs that come prepared will do
    _masks: dict[tuple[int, int], dict[str, DeviceArray]] = field(default_factory=dict)

    def check_takes_pictures(self) -> None:
        if not self.knows_scaling:
            raise ClinferError(_UNSAID)

    def feeds(self, picture: DeviceArray, size: tuple[int, int]) -> dict[str, DeviceArray]:
        """The picture, and a mask that hides none of it for a model such as DETR that asks for one."""
        assert self.prepare is not None
        if size not in self._masks:
            self._masks.clear()
            masks = _full_masks(self.session, self.prepare.input_name, size)
            self._masks[size] = {name: self.session.to_device(mask) for name, mask in masks.items()}
        return {self.prepare.input_name: picture, **self._masks[size]}


def choose_task(
    session: InferenceSession,
    asked: TaskOptions,
    prepare: Preprocess | None = None,
    postprocess: Postprocess[Any] | None = None,
) -> Task:
    settled = (
        ("prepare", prepare, _ABOUT_PICTURES),
        ("postprocess", postprocess, ("labels", *ONLY_FOR)),
    )
    for argument, part, names in settled:
        if part is not None and (unused := asked.given(*names)):
            raise ClinferError(f"{argument} is given, so {min(unused)} would have no effect. Leave one out.")
    metadata = session.get_modelmeta().custom_metadata_map
    port = _picture_port(session, insists=bool(asked.given(*_ABOUT_PICTURES)))
    own = functools.cache(lambda: own_labels(session))
    labels = () if asked.labels is None else read_labels(asked.labels)
    shapes = functools.cache(lambda: _output_shapes(session, port, asked))
    if asked.task is not None:
        check_choice("task", asked.task, _TASKS)
        name, task_from = asked.task, "as asked"
    elif metadata.get("task") == "obb" and postprocess is None:
        raise ClinferError(
            "This model finds rotated boxes, which aren't decoded. The task 'raw' gives its outputs."
        )
    elif metadata.get("task") in _ULTRALYTICS_TASKS and "names" in metadata:
        name, task_from = _ULTRALYTICS_TASKS[metadata["task"]], "from the model's metadata"
    else:
        named = labels or (own() if port else labels_in(metadata))
        name = "detect" if asked.layout else _task_by_shape(shapes(), port, named)
        task_from = "from the outputs' shapes"
    chosen = {"device": session.device.name, "task": f"{name} ({task_from})"}
    if postprocess is None:
        if name == "detect" and asked.layout in (None, "auto"):
            layout = declared_layout(metadata) or guess_layout(shapes(), own_count(session)) or "auto"
            asked = replace(asked, layout=layout)
        if name == "detect" and asked.relative_boxes is None and _scales_its_boxes(session, port, asked):
            asked = replace(asked, relative_boxes=True)
        labels_from = "from the model's metadata" if labels_in(metadata) else "from config.json"
        if asked.labels is not None:
            labels_from = "as asked"
        elif name != "raw":
            labels = own()
        postprocess, chosen["postprocessing"] = _postprocess(session, name, asked, labels, shapes)
        chosen["labels"] = f"{len(labels)} ({labels_from})" if labels else "none found; classes are numbered"
    else:
        chosen["task"] = f"{type(postprocess).__name__} (as given)"
    if prepare is None and port is not None:
        options, origin = _preparing(session, port, name, asked, postprocess)
        overrides = asked.given(*PREPARING)
        is_said = bool((options | overrides).keys() & usual.SCALING)
        if not is_said:
            options, origin = options | usual.guessed_scaling(port), "a guess: what is usual for such a model"
        prepare = Preprocess(session, **overridden(options, overrides))
        if not is_said and isinstance(postprocess, TopK | Segment):
            chosen["preprocessing"] = "none; inputs must come prepared"
            return Task(session, prepare, postprocess, chosen, knows_scaling=False)
        listed = ", ".join(asked.given("preset", *PREPARING))
        chosen["preprocessing"] = f"{prepare} ({origin}{'; as asked: ' * bool(listed)}{listed})"
    elif prepare is not None:
        chosen["preprocessing"] = f"{prepare} (as given)"
    return Task(session, prepare, postprocess, chosen)


def _picture_port(session: InferenceSession, *, insists: bool) -> ImagePort | None:
    if not insists and all(len(port.shape) != 4 for port in session.get_inputs()):
        return None  # three axes are far more often a batch of signals
    try:
        return find_image_port(session)
    except ClinferError:
        if insists:
            raise
        return None


def _output_shapes(
    session: InferenceSession, port: ImagePort | None, asked: TaskOptions
) -> list[Sequence[Any]]:
    """As declared. Exporters often leave too many sizes open to go by, and then a blank picture is tried."""
    declared: list[Sequence[Any]] = [output.shape for output in session.get_outputs()]
    is_telling = all(shape and all(isinstance(size, int) for size in shape[1:]) for shape in declared)
    if port is None or is_telling or (len(declared[0]) == 4 and isinstance(declared[0][1], int)):
        return declared
    wanted = checked_size("size", asked.size or _TRIAL_SIDE)
    size = port.size[0] or wanted[0], port.size[1] or wanted[1]
    try:
        feeds = _full_masks(session, port.name, size)
        outputs = session.run_on_device(None, feeds | {port.name: np.zeros(port.shape(size), port.dtype)})
    except ClinferError:
        return declared
    found = [getattr(output, "shape", ()) for output in outputs]
    return found if all(map(all, found)) else declared  # a model with its own NMS finds nothing there


def _task_by_shape(shapes: Sequence[Sequence[Any]], port: ImagePort | None, labels: Sequence[str]) -> str:
    wide_axes = [size for size in shapes[0][1:] if size != 1]
    if len(wide_axes) <= 1 and shapes[0] and (port or labels):
        return "classify"
    if port and len(shapes[0]) == 4:
        return "segment"
    return "detect" if port and holds_boxes(shapes, len(labels)) else "raw"


def _postprocess(
    session: InferenceSession,
    name: str,
    asked: TaskOptions,
    labels: Sequence[str],
    shapes: Callable[[], list[Sequence[Any]]],
) -> tuple[Postprocess[Any], str]:
    for option in asked.given(*ONLY_FOR):
        if name not in ONLY_FOR[option]:
            raise ClinferError(
                f"{option} means nothing to the task {name!r}. Leave it out, or name another task."
            )
    if name == "detect":
        options = asked.given("threshold", "iou", "relative_boxes", "max_detections", "classes")
        detect = Detect(session, asked.layout or "auto", labels=labels, **options)
        suppression = f"NMS at an overlap of {detect.iou:g}" if detect.iou < 1 else "no NMS"
        unit = ", boxes from 0 to 1" * detect.relative_boxes
        return detect, f"{detect.layout} layout{unit}, scores over {detect.threshold:g}, {suppression}"
    if name == "classify":
        count = 5 if asked.top_k is None else asked.top_k
        best = TopK(session, count, labels=labels, **asked.given("threshold", "classes", "activation"))
        activation = best.activation_for(shapes())
        scored = "as the model scores them" if activation == "none" else f"by {activation}"
        return best, f"the best {count}, {scored}"
    if name == "segment":
        shape = session.get_outputs()[0].shape
        sizes = [size if isinstance(size, int) else math.inf for size in shape]
        last = len(shape) == 4 and sizes[3] < sizes[1] and find_image_port(session).interleaved
        segment = Segment(session, channels_last=last, labels=labels, **asked.given("threshold"))
        return segment, f"each pixel's likeliest class, on the {'last' if last else 'second'} axis"
    return Raw(session), "none"


def _scales_its_boxes(session: InferenceSession, port: ImagePort | None, asked: TaskOptions) -> bool:
    """YOLO's TensorFlow Lite exports give boxes from 0 to 1, so that 8 bits can hold scores beside them."""
    described = session.get_modelmeta()
    if described.producer_name != "TensorFlow Lite" or asked.layout == "yolo-nas":
        return False
    if asked.layout == "nms-free" and not (port and port.interleaved):
        return False  # Ultralytics' newer exporter, which keeps the channels first, leaves these in pixels
    return "names" in described.custom_metadata_map or "int" in session.get_outputs()[0].type


def _preparing(
    session: InferenceSession, port: ImagePort, name: str, asked: TaskOptions, postprocess: Postprocess[Any]
) -> tuple[dict[str, Any], str]:
    """Preprocess's options, and their origin. They hold no scaling unless something says what it is."""
    metadata = session.get_modelmeta().custom_metadata_map
    layout = postprocess.layout if isinstance(postprocess, Detect) else ""
    scaling, origin = usual.implied_scaling(port, layout, metadata)
    config, config_origin = _config(session, asked)
    if config is None:
        options = usual.geometry(port, name, layout, parse_literal(metadata.get("imgsz", ""))) | scaling
        origin = origin if "imgsz" in metadata else f"the usual fit{origin and ', values '}{origin}"
    else:
        options, origin = hub_config.options_from_config(config, port.size), config_origin
        if port.dtype.kind != "f" or not options.keys() & usual.SCALING:
            options |= scaling
    if asked.preset is not None:
        check_choice("preset", asked.preset, usual.PRESETS)
        if port.dtype.kind != "f":
            raise ClinferError(f"The input {port.name!r} is {port.dtype}, and takes no preset. Leave it out.")
        options |= usual.PRESETS[asked.preset]
    return options, origin


def _config(session: InferenceSession, asked: TaskOptions) -> tuple[Mapping[str, Any] | None, str]:
    if asked.config is not None:
        return hub_config.read_config(asked.config), "from the config"
    if file := file_beside(session, hub_config.PREPROCESSOR_CONFIG):
        return hub_config.read_config(file), f"from {hub_config.PREPROCESSOR_CONFIG}"
    settings = model_config(session)
    return settings if "pretrained_cfg" in settings else None, "from config.json"


def _full_masks(session: InferenceSession, picture: str, size: tuple[int, int]) -> dict[str, np.ndarray]:
    """For each input but the picture."""
    masks = {}
    for port in engine_of(session).ports:
        if port.name == picture:
            continue
        if "mask" not in port.name.lower() or len(port.shape or ()) != 3:
            raise ClinferError(
                f"Besides the picture the model needs {port.name!r}, which a frame can't supply. "
                "Use Preprocess and run_on_device yourself."
            )
        sides = zip(port.shape or (), (1, *size), strict=True)
        masks[port.name] = np.ones(
            [fixed if isinstance(fixed, int) else side for fixed, side in sides], port.dtype
        )
    return masks
