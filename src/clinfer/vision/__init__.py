"""From a camera's frame to a decision, without leaving the device. See docs/edge.md."""

from clinfer.vision.adaptive import AdaptiveSession
from clinfer.vision.detect import Detect
from clinfer.vision.filters import Convolution, Gaussian, OpenCLStep, Sobel
from clinfer.vision.frame import Frame
from clinfer.vision.pipeline import Pipeline
from clinfer.vision.postprocess import Segment, TopK
from clinfer.vision.preprocess import Preprocess
from clinfer.vision.results import Classes, Detections, Mask, Result
from clinfer.vision.sources.base import from_iterable
from clinfer.vision.sources.opening import open_source

__all__ = [
    "AdaptiveSession",
    "Classes",
    "Convolution",
    "Detect",
    "Detections",
    "Frame",
    "Gaussian",
    "Mask",
    "OpenCLStep",
    "Pipeline",
    "Preprocess",
    "Result",
    "Segment",
    "Sobel",
    "TopK",
    "from_iterable",
    "open_source",
]
