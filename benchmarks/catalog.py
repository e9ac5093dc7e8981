"""The benchmark's models: what each is called, where it comes from and what it is fed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

Feeds = dict[str, np.ndarray]

_SAMPLED_ROWS = 4


@dataclass(frozen=True)
class Case:
    """A model file and the size of its inputs."""

    model: str
    batch: int = 1
    exporter: str = "dynamo"  # or "script", PyTorch's older one
    open_sizes: bool = False  # the file leaves batch and sequence sizes open
    length: int = 0  # tokens, pixels across or elements, where it is not the model's usual
    sampled: bool = False  # only a few rows of the batch are checked

    def __str__(self) -> str:
        return f"{self.model} ×{self.batch}" + (" open" if self.open_sizes else "")

    def feeds(self, seed: int = 0) -> Feeds:
        model = MODELS[self.model]
        return model.feeds(np.random.default_rng(seed), self.batch, self.length or model.length)

    def checked_rows(self, array: np.ndarray) -> np.ndarray:
        if not self.sampled or len(array) <= _SAMPLED_ROWS:
            return array
        return array[np.linspace(0, len(array) - 1, _SAMPLED_ROWS).astype(int)]

    @property
    def scheme(self) -> str:
        return MODELS[self.model].scheme

    @property
    def source(self) -> "Case | None":
        """The same case of the model that this one is quantised or converted from."""
        name = MODELS[self.model].source
        return replace(self, model=name) if name else None


@dataclass(frozen=True)
class Model:
    feeds: Callable[[np.random.Generator, int, int], Feeds]
    length: int
    origin: str = "torch"  # or "hub", "package", "synthetic", "quantiser", "builder"
    address: str = ""  # the trained weights' repository, or the published file
    outputs: tuple[str, ...] = ("logits",)
    open_axes: dict[int, str] = field(default_factory=lambda: {0: "batch"})
    batch: int = 1  # the usual one
    step: int = 1  # between the lengths that it takes
    scheme: str = ""  # of quantisation: "qdq", "qoperator", "dynamic", "q4", "q4f16" or "tflite"
    source: str = ""


def _pixels(random: np.random.Generator, *sizes: int) -> np.ndarray:
    """A tint, blocks of colour and fine noise. Pure noises all get one answer, which would hide a mix-up."""
    *leading, height, width = sizes
    blocks = random.standard_normal((*leading, -(-height // 16), -(-width // 16)), np.float32)
    coarse = blocks.repeat(16, -2).repeat(16, -1)[..., :height, :width]
    tint = random.standard_normal((*leading, 1, 1), np.float32)
    return 0.7 * tint + 0.6 * coarse + 0.3 * random.standard_normal(sizes, np.float32)


def _images(random: np.random.Generator, batch: int, side: int) -> Feeds:
    return {"pixel_values": _pixels(random, batch, 3, side, side)}


def _tokens(random: np.random.Generator, batch: int, length: int) -> Feeds:
    return {
        "input_ids": random.integers(1000, 30000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
    }


def _typed_tokens(random: np.random.Generator, batch: int, length: int) -> Feeds:
    return {**_tokens(random, batch, length), "token_type_ids": np.zeros((batch, length), np.int64)}


def _clip_tokens(random: np.random.Generator, batch: int, length: int) -> Feeds:
    tokens = random.integers(1000, 30000, (batch, length))
    tokens[:, -1] = 49407  # the end of the text, where the tower reads its result
    return {"input_ids": tokens}


def _printed(random: np.random.Generator, batch: int, height: int, width: int) -> Feeds:
    """Lines of digits. On anything but text the detector's output is zero, and there is nothing to check."""
    from PIL import Image, ImageDraw

    pages = []
    for _ in range(batch):
        page = Image.new("RGB", (width, height), "white")
        for top in range(6, height - 36, 64):
            digits = "".join(map(str, random.integers(0, 10, max(1, width // 20))))
            ImageDraw.Draw(page).text((8, top), digits, "black", font_size=30)
        pages.append(np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1)
    return {"x": np.ascontiguousarray(np.stack(pages))}


def _phonemes(random: np.random.Generator, batch: int, length: int) -> Feeds:
    return {
        "input": random.integers(14, 40, (batch, length)),
        "input_lengths": np.full(batch, length, np.int64),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that two engines can agree
    }


def _voice(random: np.random.Generator, batch: int, samples: int) -> Feeds:
    return {
        "input": 0.1 * random.standard_normal((batch, samples), np.float32),
        "state": 0.1 * random.standard_normal((2, batch, 128), np.float32),
        "sr": np.array(16000),
    }


def _spectra(random: np.random.Generator, batch: int, frames: int) -> Feeds:
    return {"input_features": random.standard_normal((batch, 80, frames), np.float32)}


def _nodes(random: np.random.Generator, batch: int, nodes: int) -> Feeds:
    return {"features": random.standard_normal((batch, nodes, 64), np.float32)}


def _graph(random: np.random.Generator, batch: int, nodes: int) -> Feeds:
    return {**_nodes(random, batch, nodes), "edges": random.integers(0, nodes, (2, 10 * nodes))}


def _matrix(random: np.random.Generator, batch: int, size: int) -> Feeds:
    return {"x": random.standard_normal((size, size), np.float32).astype(np.float16)}


def _half_rows(random: np.random.Generator, batch: int, size: int) -> Feeds:
    return {"x": random.standard_normal((batch, size), np.float32).astype(np.float16)}


def _byte_images(random: np.random.Generator, batch: int, side: int) -> Feeds:
    pixels = 48 * _pixels(random, batch, 3, side, side).transpose(0, 2, 3, 1)
    return {"pixel_values": np.ascontiguousarray(pixels.clip(-128, 127), np.int8)}


def _kept_with_the_file(random: np.random.Generator, batch: int, length: int) -> Feeds:
    raise LookupError("A chat model's cache comes from its weights: use `files.feeds_of`.")


def _rows(random: np.random.Generator, batch: int, elements: int) -> Feeds:
    return {"x": random.standard_normal((max(1, elements // 1024), min(elements, 1024)), np.float32)}


def _classifier(address: str = "") -> Model:
    return Model(_images, 224, address=address)


def _encoder(feeds: Callable[[np.random.Generator, int, int], Feeds], address: str) -> Model:
    return Model(feeds, 128, "torch", address, ("last_hidden_state",), {0: "batch", 1: "sequence"})


CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/"
_PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

MODELS = {
    "resnet50": _classifier("timm/resnet50.a1_in1k"),
    "resnet50-hf": _classifier("microsoft/resnet-50"),  # the same layers, without timm
    "mobilenetv2": _classifier("timm/mobilenetv2_100.ra_in1k"),
    "bert": _encoder(_typed_tokens, "google-bert/bert-base-uncased"),
    "vit": _classifier("google/vit-base-patch16-224"),
    "minilm": Model(_typed_tokens, 48, "hub", _MINILM + "model.onnx", batch=2),
    "minilm-torch": _encoder(_typed_tokens, "sentence-transformers/all-MiniLM-L6-v2"),
    "ocr-det": Model(
        lambda random, batch, side: _printed(random, batch, side, side),
        640,
        "package",
        "rapidocr/models/*OCR*_det_*.onnx",
        step=32,
    ),
    "ocr-rec": Model(
        lambda random, batch, width: _printed(random, batch, 48, width),
        320,
        "package",
        "rapidocr/models/*OCR*_rec_*.onnx",
        step=8,
    ),
    # Held out: no default of the engine may be chosen by looking at these.
    "resnet18": _classifier("timm/resnet18.a1_in1k"),
    "convnext": _classifier("timm/convnext_tiny.fb_in1k"),
    "efficientnet": _classifier("timm/efficientnet_b0.ra_in1k"),
    "distilbert": _encoder(_tokens, "distilbert/distilbert-base-uncased"),
    # Models that users bring.
    "minilm-int8": Model(
        _typed_tokens, 48, "hub", _MINILM + "model_quantized.onnx", batch=2, scheme="dynamic", source="minilm"
    ),
    "piper": Model(_phonemes, 64, "hub", _PIPER),
    "detr": Model(_images, 512, address="facebook/detr-resnet-50", outputs=("logits", "pred_boxes")),
    "yolo": Model(_images, 640, outputs=("detections",)),
    "clip-image": Model(_images, 224, address="openai/clip-vit-base-patch32", outputs=("image_embeds",)),
    "clip-text": Model(_clip_tokens, 77, address="openai/clip-vit-base-patch32", outputs=("text_embeds",)),
    # Further kinds of architecture, for the vendors' compilers.
    "swin": _classifier("timm/swin_tiny_patch4_window7_224.ms_in1k"),
    "densenet": _classifier("timm/densenet121.ra_in1k"),
    "unet": Model(_images, 256),
    "whisper-encoder": Model(_spectra, 3000, address="openai/whisper-tiny", outputs=("last_hidden_state",)),
    "lstm": Model(_spectra, 200),
    # And for the sweep.
    "shufflenet": _classifier(),
    "squeezenet": _classifier(),
    "mobilenetv3": _classifier("timm/mobilenetv3_large_100.ra_in1k"),
    "ghostnet": _classifier("timm/ghostnetv2_100.in1k"),
    "regnet": _classifier("timm/regnety_004.pycls_in1k"),
    "resnext": _classifier("timm/resnext50_32x4d.a1h_in1k"),
    "inception": Model(_images, 299, address="timm/inception_v3.tv_in1k"),
    "mobilevit": Model(_images, 256, address="timm/mobilevit_xs.cvnets_in1k"),
    "upscaler": Model(_images, 96),
    "denoiser": Model(_images, 32, batch=2),
    "gru": Model(_spectra, 100, batch=8),
    "separable": Model(_spectra, 400),
    "deformable": Model(_images, 320),
    "regions": Model(_images, 320),
    "warper": Model(_images, 384),
    "centres": Model(_images, 512),
    "messages": Model(_graph, 5000),
    "mesh": Model(_nodes, 5000),
    "wide-heads": Model(_images, 384),
    # Single kernels.
    "one-node": Model(_rows, 16, "synthetic"),
    "tiny-loop": Model(_rows, 16, "synthetic"),
    "silero": Model(_voice, 576, "package", "silero_vad/data/silero_vad.onnx"),
    "product": Model(_matrix, 4096, "synthetic"),
    "elementwise": Model(_rows, 64 << 20, "synthetic"),
    "layernorm": Model(_rows, 64 << 20, "synthetic"),
    "softmax": Model(_rows, 64 << 20, "synthetic"),
    # Eight products in a row, so that no cache holds their weights.
    "products-fp16": Model(_half_rows, 8192, "synthetic"),
    "products-q4": Model(_half_rows, 8192, "synthetic", scheme="q4f16"),
    # A length of 1 is one step of a chat.
    "smollm2-q4": Model(_kept_with_the_file, 512, "builder", scheme="q4"),
    "smollm2-q4f16": Model(_kept_with_the_file, 512, "builder", scheme="q4f16"),
}


def _steps(random: np.random.Generator, batch: int, steps: int, width: int) -> Feeds:
    return {"x": random.standard_normal((steps, batch, width), np.float32)}


# Recurrent layers alone: the cell, layers, width and directions.
RECURRENT = {
    f"{cell.lower()}-{layers}x{width}" + "-both" * (ways - 1): (cell, layers, width, ways)
    for cell in ("LSTM", "GRU")
    for layers, width, ways in ((1, 128, 1), (2, 256, 2), (3, 512, 1), (1, 1024, 1), (2, 1024, 2))
}
MODELS |= {name: Model(partial(_steps, width=shape[2]), 100) for name, shape in RECURRENT.items()}


def _quantised(source: str, scheme: str) -> Model:
    return replace(MODELS[source], origin="quantiser", scheme=scheme, source=source)


MODELS |= {
    f"{source}-{scheme}": _quantised(source, scheme)
    for scheme, sources in {
        "qdq": ("resnet50", "resnet50-hf", "mobilenetv2", "yolo"),
        "qoperator": ("resnet50", "mobilenetv2", "unet"),
        "dynamic": ("bert", "vit"),
        "q4": ("bert",),
    }.items()
    for source in sources
}
MODELS["mobilenetv2-tflite"] = replace(_quantised("mobilenetv2-qdq", "tflite"), feeds=_byte_images)

HEADLINE = ("resnet50", "mobilenetv2", "bert", "vit")
ENGINE = (*HEADLINE, "minilm")
CPU = (*ENGINE, "ocr-det", "ocr-rec")
HELD_OUT = ("resnet18", "convnext", "efficientnet", "distilbert")
# ONNX Runtime leaves some layers of a signed QDQ model in floats, so the unsigned form is its best case.
QUANTISED_CPU = (
    *("minilm-int8", "resnet50-qdq", "mobilenetv2-qdq", "resnet50-qoperator", "mobilenetv2-qoperator"),
    *("smollm2-q4", "smollm2-q4f16"),
)
QUANTISED_HELD_OUT = ("yolo-qdq", "vit-dynamic", "unet-qoperator")
LIGHT = ("shufflenet", "mobilenetv2", "mobilenetv3", "efficientnet", "ghostnet", "regnet")
SWEEP = (
    *LIGHT,
    *("squeezenet", "resnet18", "resnext", "inception", "densenet", "convnext", "mobilevit", "swin"),
    *("yolo", "unet", "upscaler", "denoiser", "lstm", "gru", "distilbert", "clip-text", "whisper-encoder"),
    *("separable", "deformable", "regions", "warper", "centres", "messages", "mesh", "wide-heads"),
)
REAL = ("ocr-det", "ocr-rec", "piper", "minilm-int8", "detr", "yolo", "clip-image", "clip-text")
