"""From a camera's frame to a decision, without leaving the device. See docs/edge.md."""

from clinfer.vision.frames.frame import Frame
from clinfer.vision.postprocessing.classify import TopK
from clinfer.vision.postprocessing.detect import Detect
from clinfer.vision.postprocessing.results import Classes, Detections, Mask, Result
from clinfer.vision.postprocessing.segment import Segment
from clinfer.vision.power.adaptive import AdaptiveSession
from clinfer.vision.preprocessing.filters import Convolution, Gaussian, OpenCLStep, Sobel
from clinfer.vision.preprocessing.preprocess import Preprocess
from clinfer.vision.sources.base import from_iterable
from clinfer.vision.sources.opening import open_source
from clinfer.vision.streaming.pipeline import Pipeline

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
