"""From a raw frame to the model's input, in one kernel."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.device.array import DeviceArray
from clinfer.device.kernel import Kernel, floats, ints
from clinfer.device.planes import Uploaded, Uploader
from clinfer.engine.session import InferenceSession, engine_of
from clinfer.errors import ClinferError
from clinfer.vision.checks import LONGEST_SIDE, check_number, checked_name, checked_size
from clinfer.vision.frames import formats
from clinfer.vision.frames.frame import Frame
from clinfer.vision.kernels.source import kernel_source, typed
from clinfer.vision.preprocessing.filters import Step, build_passes
from clinfer.vision.preprocessing.hub_config import options_from_config, read_config
from clinfer.vision.preprocessing.placement import FITS, Placement, place
from clinfer.vision.preprocessing.ports import ImagePort, find_image_port
from clinfer.vision.preprocessing.resampling import Resampling, plan_resampling, tiling_for

FILTERS = ("nearest", "bilinear", "bicubic", "area")
_SIZES_KEPT = 32
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class Staged:
    """A frame that is on the device, and not yet resampled."""

    frame: Frame
    placement: Placement
    resampling: Resampling
    uploaded: Uploaded


class Preprocess:
    """Converts, resizes, pads and normalises frames for one model. Any number of threads may call it."""

    def __init__(
        self,
        session: InferenceSession,
        size: tuple[int, int] | None = None,
        *,
        fit: str = "stretch",
        filter: str = "bilinear",
        antialias: bool = True,
        order: str = "rgb",
        scale: float | None = None,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        pad: float = 114,
        crop_fraction: float = 1.0,
        steps: Sequence[Step] = (),
        input: str | None = None,
    ) -> None:
        """
        size: (height, width); by default the model's.
        fit: "stretch", "crop" (the centre), "letterbox", or "aspect" for a model of open size, which scales
            the short side to `min(size)` unless the long one would pass `max(size)`.
        filter: "nearest", "bilinear", "bicubic" or "area": Pillow's with `antialias`, and OpenCV's without.
        order: the model's channels, "rgb" or "bgr".
        scale, mean, std: a value is (grey level × scale − mean) / std. `scale` is 1/255, or 1 for integers.
        pad: the grey level of a letterbox's bars.
        crop_fraction: the share that is kept, such as 0.875: of the short side, or with "stretch" of both.
        steps: filters, applied after resizing.
        input: the input's name, where several could take a picture.
        """
        self.link = engine_of(session).link
        self._port = port = find_image_port(session, input)
        self._fit = checked_name("fit", fit, FITS, {"centercrop": "crop", "centrecrop": "crop"})
        filter, order = checked_name("filter", filter, FILTERS), checked_name("order", order, ("rgb", "bgr"))
        check_number("pad", pad, 0, 255)
        check_number("crop_fraction", crop_fraction, 0.05, 1)
        scale = (1 / 255 if port.dtype.kind == "f" else 1) if scale is None else scale
        check_number("scale", scale, 1e-12, 1e12)
        self.size = _checked_target(port, size, self._fit)
        self._antialias, self._crop_fraction = bool(antialias), crop_fraction
        self._blue_first, self._pad = order == "bgr", pad
        means, deviations = _per_channel("mean", mean, port), _per_channel("std", std, port)
        if np.abs(deviations).min() < 1e-12:
            raise ClinferError(f"std is {std!r}, and values are divided by it. Give numbers other than 0.")
        self._normalising = floats(*(scale / deviations), 0), floats(*(-means / deviations), 0)
        self._passes = build_passes(self.link, steps)
        self.uploader = Uploader(self.link)
        on_cpu = self.link.memory.capabilities.family == "cpu"
        self._resamplers = ("resample_pixels", "resample_tiles")[: 1 + on_cpu]
        self._kernels: dict[tuple[str, str], Kernel] = {}
        self._resampling = functools.lru_cache(_SIZES_KEPT)(
            functools.partial(plan_resampling, self.link, filter=filter, antialias=self._antialias)
        )
        fitting = {"crop": f"crop of {crop_fraction:.3g}", "letterbox": f"letterbox on grey {pad:g}"}
        if crop_fraction < 1:
            fitting["stretch"] = f"stretch, then a crop of {crop_fraction:.3g}"
        self._description = (
            f"{self.size[0]}×{self.size[1]} {order if port.channels == 3 else 'grey'}, "
            f"{fitting.get(self._fit, self._fit)}, {filter} as {'Pillow' if antialias else 'OpenCV'}, "
            f"scale {scale:.4g}, mean {_listed(means)}, std {_listed(deviations)}"
        )

    @classmethod
    def from_config(
        cls, session: InferenceSession, config: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any
    ) -> "Preprocess":
        """`config` is a hub's `preprocessor_config.json`: a path, its folder, "hf://owner/repo" or a dict."""
        engine_of(session)
        size = find_image_port(session, overrides.get("input")).size
        return cls(session, **overridden(options_from_config(read_config(config), size), overrides))

    @property
    def input_name(self) -> str:
        return self._port.name

    def __call__(self, frame: Frame) -> DeviceArray:
        """The frame's memory may be reused once this returns."""
        staged = self.stage(frame, ahead=False)
        try:
            return self.apply(staged)
        finally:
            if staged.uploaded.borrowed:
                self.link.download([], list(staged.uploaded.borrowed))

    def placement(self, frame: Frame) -> Placement:
        """Where the frame lands in the input. Postprocessing uses it for results in the frame's pixels."""
        return place((frame.height, frame.width), self.size, self._fit, self._crop_fraction)

    def mapped(self, shape: int | Sequence[int]) -> np.ndarray:
        """A uint8 array for a camera or decoder to fill. A Frame over it is uploaded with no host copy."""
        sides = [shape] if isinstance(shape, int) else list(shape)
        check_number("The array's size", math.prod(sides), 1, 4 * LONGEST_SIDE**2, whole=True)
        return self.uploader.mapped(math.prod(sides)).reshape(sides)

    def __str__(self) -> str:
        return self._description

    def in_place(self, feeds: Mapping[str, np.ndarray]) -> Placement | None:
        """For an input that the caller has prepared: results stay in its own pixels."""
        shape = np.shape(feeds.get(self._port.name, ()))
        if len(shape) < 3 or not all(shape):
            return None
        height, width = shape[-3:-1] if self._port.interleaved else shape[-2:]
        return place((height, width), (height, width), "stretch")

    def stage(self, frame: Frame, *, ahead: bool) -> Staged:
        """The half of the work that a pipeline does on the source's thread."""
        if not isinstance(frame, Frame):
            raise ClinferError(
                f"Give a Frame, such as Frame(array, format='bgr'), not a {type(frame).__name__}."
            )
        self.link.context.check_process()
        placement = self.placement(frame)
        resampling = self._resampling(
            placement.without_padding() if self._passes else placement, len(frame.planes)
        )
        return Staged(
            frame, placement, resampling, self.uploader.upload(frame.planes, resampling.rows, ahead=ahead)
        )

    def apply(self, staged: Staged) -> DeviceArray:
        try:
            result = self.link.empty(self._port.shape(staged.placement.target), self._port.dtype, "An input")
            if self._passes:
                self._filter_into(result, staged)
            else:
                self._resample(result, staged, staged.placement.target, self._normalising)
            return result
        finally:
            self.uploader.release(staged.uploaded)

    def _resample(
        self, result: DeviceArray, staged: Staged, size: tuple[int, int], normalising: tuple[bytes, bytes]
    ) -> None:
        frame, resampling, uploaded = staged.frame, staged.resampling, staged.uploaded
        planes = [plane for plane, _ in formats.FORMATS[frame.format].samples]
        arguments: tuple[Any, ...] = (
            *[uploaded.buffers[plane] for plane in planes],
            ints(*[uploaded.offsets[plane] for plane in planes], 0),
            ints(*[uploaded.strides[plane] for plane in planes], 0),
            formats.colour_terms(frame.matrix, frame.range),
            result,
            *resampling.tables,
            resampling.thinned_rows if uploaded.is_thinned else resampling.whole_rows,
            *resampling.sizes,
            *normalising,
            floats(self._pad),
        )
        if "resample_tiles" in self._resamplers and resampling.tiles:
            row_bytes = ints(frame.planes[0].shape[1], frame.planes[-1].shape[1])
            self._kernel("resample_tiles", frame).launch(
                resampling.tiles, *arguments, resampling.tile, row_bytes, group=1
            )
        else:
            self._kernel("resample_pixels", frame).launch(size[0] * size[1], *arguments)

    def _filter_into(self, result: DeviceArray, staged: Staged) -> None:
        placement, channels = staged.placement, self._port.channels
        height, width = placement.without_padding().target
        source, target = (self.link.empty((channels, height, width), _FLOAT, "A filter") for _ in range(2))
        self._resample(source, staged, (height, width), (floats(1, 1, 1, 1), floats(0, 0, 0, 0)))
        grid, sides = (width, height, channels), (ints(height), ints(width))
        for kernel, extras in self._passes:
            kernel.launch_exactly(grid, source, target, *sides, *extras)
            source, target = target, source
        self._kernel("normalise", staged.frame).launch(
            math.prod(placement.target),
            source,
            result,
            ints(*placement.target[::-1]),
            ints(*placement.content),
            *self._normalising,
            floats(self._pad),
        )

    def _kernel(self, name: str, frame: Frame) -> Kernel:
        if (name, frame.format) not in self._kernels:
            port, feeds_filters = self._port, bool(self._passes) and name != "normalise"
            definitions = {
                **formats.kernel_definitions(frame.format),
                **typed("TARGET", _FLOAT if feeds_filters else port.dtype),
                "CHANNELS": port.channels,
                "INTERLEAVED": int(port.interleaved and not feeds_filters),
                "BLUE_FIRST": int(self._blue_first),
                **tiling_for(self.link),
            }
            # A frame's size chooses between the resamplers, so they are built together.
            files = [f"{each}.cl" for each in (self._resamplers if name in self._resamplers else [name])]
            source = kernel_source("pixels.cl", *files, definitions=definitions)
            self._kernels[name, frame.format] = Kernel(self.link, source, name)
        return self._kernels[name, frame.format]


def overridden(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever asks for a stretch wants the whole frame, whatever share the usual crop keeps."""
    return {**options, **({"crop_fraction": 1.0} if overrides.get("fit") == "stretch" else {}), **overrides}


def _checked_target(port: ImagePort, size: Any, fit: str) -> tuple[int, int]:
    if size is None and None in port.size:
        raise ClinferError(f"The input {port.name!r} has no fixed size. Give one, as (height, width).")
    target = checked_size("size", port.size if size is None else size)
    if fit == "aspect" and port.size != (None, None):
        raise ClinferError(f"fit='aspect' needs an input of open size, and {port.name!r} is {port.size}.")
    if any(fixed not in (None, side) for fixed, side in zip(port.size, target, strict=True)):
        raise ClinferError(
            f"size is {target}, and the input {port.name!r} takes (height, width) = {port.size}."
        )
    return target


def _per_channel(name: str, given: Any, port: ImagePort) -> np.ndarray:
    try:
        values = np.broadcast_to(np.asarray(given, np.float64), 3)
    except (TypeError, ValueError):
        values = np.full(3, np.nan)
    if not (np.abs(values) < 1e12).all() or (port.channels == 1 and np.ptp(values)):
        raise ClinferError(
            f"{name} is {given!r}. Give a number, or one for each of the {port.channels} channels."
        )
    return values


def _listed(values: np.ndarray) -> str:
    return ",".join(f"{value:.4g}" for value in (values if np.ptp(values) else values[:1]))
