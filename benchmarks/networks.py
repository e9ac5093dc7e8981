"""The catalog's PyTorch models, with trained weights or with seeded random ones that behave like them."""

import numpy as np
import torch
from torch import nn

from benchmarks.catalog import MODELS, RECURRENT, Case
from benchmarks.detector import Detector
from benchmarks.sampling_networks import DeformableDecoder, RegionHead, Warper
from benchmarks.selecting_networks import Centres, Messages
from benchmarks.small_networks import (
    Denoiser,
    Recogniser,
    Recurrent,
    Separable,
    Tagger,
    UNet,
    Upscaler,
    WideHeads,
)

_OWN = {
    "yolo": Detector,
    "unet": UNet,
    "lstm": Recogniser,
    "gru": Tagger,
    "upscaler": Upscaler,
    "denoiser": Denoiser,
    "separable": Separable,
    "deformable": DeformableDecoder,
    "regions": RegionHead,
    "warper": Warper,
    "centres": Centres,
    "messages": Messages,
    "mesh": lambda: Messages(torch.from_numpy(Case("messages").feeds()["edges"])),
    "wide-heads": WideHeads,
}
_TORCHVISION = {"shufflenet": "shufflenet_v2_x1_0", "squeezenet": "squeezenet1_1"}
# The model's class and its configuration's, with the arguments that the first takes.
_TRANSFORMERS = {
    "bert": ("BertModel", "BertConfig", {"add_pooling_layer": False}),
    "minilm-torch": ("BertModel", "BertConfig", {"add_pooling_layer": False}),
    "distilbert": ("DistilBertModel", "DistilBertConfig", {}),
    "vit": ("ViTForImageClassification", "ViTConfig", {}),
    "resnet50-hf": ("ResNetForImageClassification", "ResNetConfig", {}),
    "detr": ("DetrForObjectDetection", "DetrConfig", {}),
    "clip-image": ("CLIPVisionModelWithProjection", "CLIPVisionConfig", {}),
    "clip-text": ("CLIPTextModelWithProjection", "CLIPTextConfig", {}),
    "whisper-encoder": ("WhisperModel", "WhisperConfig", {}),
}
# Where a model differs from its configuration's defaults.
_SETTINGS = {
    "vit": {"num_labels": 1000},
    "resnet50-hf": {"num_labels": 1000},
    "minilm-torch": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
}


class Positional(nn.Module):
    """A transformers model that takes tensors by position and returns a tuple, as exporters want."""

    def __init__(self, model: nn.Module, inputs: list[str], outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def build_network(name: str, *, trained: bool) -> nn.Module:
    """Raises where trained weights are asked for and can't be fetched."""
    torch.manual_seed(0)
    model = MODELS[name]
    if model.address.startswith("timm/"):
        import timm

        network = timm.create_model(model.address.removeprefix("timm/"), pretrained=trained)
    elif name in _TORCHVISION:
        import torchvision

        network = torchvision.models.get_model(_TORCHVISION[name])
    elif name in _TRANSFORMERS:
        whole = _transformer(name, trained)
        wanted = whole.encoder if name.endswith("-encoder") else whole
        network = Positional(wanted, list(Case(name).feeds()), model.outputs)
    elif name in RECURRENT:
        network = Recurrent(*RECURRENT[name])
    else:
        network = _OWN[name]()
    network.eval().requires_grad_(False)
    if not trained:
        _randomise_vectors(network)
        _sharpen_attention(network)
        _calibrate(network, Case(name, batch=8, length=min(model.length, 224)).feeds())
    return network


def skip_attention_masks(network: nn.Module) -> None:
    """Give PyTorch its fastest attention, flash.

    The benchmark's masks hide nothing. Eager transformers notices and drops them, but can't while it is
    compiled or captured. An attention function for which no mask is registered is always given none.
    """
    if isinstance(network, Positional):
        from transformers import AttentionInterface
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        AttentionInterface.register("unmasked", sdpa_attention_forward)
        network.model.config._attn_implementation = "unmasked"


def _transformer(name: str, trained: bool) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    class_name, config_name, arguments = _TRANSFORMERS[name]
    model_class = getattr(transformers, class_name)
    if trained:
        return model_class.from_pretrained(MODELS[name].address, **arguments)
    network = model_class(getattr(transformers, config_name)(**_SETTINGS.get(name, {})), **arguments)
    for module in network.modules():
        if type(module).__name__ == "ResNetBottleNeckLayer":  # marks the end of the branch, as timm does
            nn.init.zeros_(module.layer[-1].normalization.weight)
    return network


def _randomise_vectors(network: nn.Module) -> None:
    """Fresh biases are zeros and fresh scales are ones, which exporters delete and trained models lack."""
    for module in network.modules():
        is_norm = isinstance(module, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm)
        for name, parameter in module.named_parameters(recurse=False):
            if is_norm and name == "weight":
                # A scale that starts at zero ends a residual branch. Small branches keep a deep net stable.
                parameter.uniform_(*((0.6, 1.0) if parameter.any() else (0.1, 0.3)))
            elif isinstance(module, nn.BatchNorm2d):
                # With half of every layer switched off, a random net doubles its rounding errors every
                # few layers, which no trained one does.
                parameter.normal_(0.8, 0.2)
            elif name == "bias":
                parameter.normal_(0, 0.02)
            elif name == "gamma":
                parameter.uniform_(0.1, 0.3)


def _sharpen_attention(network: nn.Module) -> None:
    """A fresh BERT attends to all tokens alike, which would hide a wrong query or key."""
    for name, parameter in network.named_parameters():
        if name.endswith((".self.query.weight", ".self.key.weight")):
            parameter.mul_(3)


def _calibrate(network: nn.Module, feeds: dict[str, np.ndarray]) -> None:
    """Set BatchNorm's statistics from a batch, so that activations stay near 1 and fit half precision."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    network(*map(torch.from_numpy, feeds.values()))
    network.eval()
