"""Kinds of network that neither timm nor transformers has."""

import functools
import itertools

import torch
from torch import nn
from torch.nn import functional

_WIDTHS = (32, 64, 128, 256, 512)


def _twice(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        for width in (inputs, outputs)
    ]
    return nn.Sequential(*itertools.chain(*layers))


class UNet(nn.Module):
    """Pools on the way down. On the way up, transposed convolutions meet the features of the same size."""

    def __init__(self) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(_WIDTHS))
        self.enter = _twice(3, _WIDTHS[0])
        self.down = nn.ModuleList(_twice(narrow, wide) for narrow, wide in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(_twice(wide, narrow) for narrow, wide in pairs[::-1])
        self.leave = nn.Conv2d(_WIDTHS[0], 21, 1)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        levels = [self.enter(pixels)]
        for down in self.down:
            levels.append(down(functional.max_pool2d(levels[-1], 2)))
        features = levels.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            features = up(torch.cat([levels.pop(), grow(features)], 1))
        return self.leave(features)


class Recogniser(nn.Module):
    """Letters from a spectrogram, through two LSTM layers in both directions."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.LSTM(80, 256, 2, bidirectional=True)
        self.letters = nn.Linear(512, 29)

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        return self.letters(self.layers(spectra.permute(2, 0, 1))[0]).log_softmax(2).transpose(0, 1)


class Tagger(nn.Module):
    """A class for each frame of a spectrogram, through three wide GRU layers."""

    def __init__(self) -> None:
        super().__init__()
        self.layers, self.classes = nn.GRU(80, 512, 3), nn.Linear(512, 12)

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        return self.classes(self.layers(spectra.permute(2, 0, 1))[0]).transpose(0, 1)


class Recurrent(nn.Module):
    def __init__(self, cell: str, layers: int, width: int, ways: int) -> None:
        super().__init__()
        self.layers = getattr(nn, cell)(width, width, layers, bidirectional=ways == 2)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return self.layers(steps)[0]


class Upscaler(nn.Module):
    """Four times the size: densely connected blocks, then a pixel shuffle and a nearest-neighbour step."""

    def __init__(self) -> None:
        super().__init__()
        three = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
        self.enter, self.grow, self.leave = three(3, 64), three(64, 4 * 32), three(32, 3)
        self.blocks = nn.ModuleList(
            nn.ModuleList([*(three(64 + 32 * step, 32) for step in range(3)), three(160, 64)])
            for _ in range(4)
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.enter(pixels)
        for *layers, last in self.blocks:
            seen = [features]
            for layer in layers:
                seen.append(functional.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
            features = features + 0.2 * last(torch.cat(seen, 1))
        larger = functional.leaky_relu(functional.pixel_shuffle(self.grow(features), 2), 0.2)
        return self.leave(functional.interpolate(larger, scale_factor=2))


class _NormedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *itertools.chain.from_iterable(
                (nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1))
                for width in (inputs, outputs)
            )
        )
        self.skip = nn.Conv2d(inputs, outputs, 1)
        self.attention = nn.MultiheadAttention(outputs, 4, batch_first=True) if attends else None
        self.norm = nn.GroupNorm(32, outputs)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.skip(features) + self.branch(features)
        if self.attention is None:
            return features
        tokens = self.norm(features).flatten(2).transpose(1, 2)
        mixed, _ = self.attention(tokens, tokens, tokens.clone(), need_weights=False)  # no fused fast path
        return features + mixed.transpose(1, 2).reshape(features.shape)


class Denoiser(nn.Module):
    """A diffusion model's UNet: group norms, attention at the smaller sizes, and upsampling."""

    def __init__(self) -> None:
        super().__init__()
        widths = (128, 128, 256, 384)
        pairs = list(enumerate(itertools.pairwise(widths)))
        self.enter, self.leave = nn.Conv2d(3, 128, 3, padding=1), nn.Conv2d(128, 3, 3, padding=1)
        self.down = nn.ModuleList(_NormedBlock(narrow, wide, level > 0) for level, (narrow, wide) in pairs)
        self.up = nn.ModuleList(
            _NormedBlock(2 * wide, narrow, level > 0) for level, (narrow, wide) in pairs[::-1]
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, levels = self.enter(pixels), []
        for down in self.down:
            levels.append(down(features))
            features = functional.avg_pool2d(levels[-1], 2)
        for up in self.up:
            features = up(torch.cat([functional.interpolate(features, scale_factor=2), levels.pop()], 1))
        return self.leave(features)


class Separable(nn.Sequential):
    """QuartzNet's kind of speech model: long filters for each channel, between products."""

    def __init__(self) -> None:
        blocks = (
            (nn.Conv1d(256, 256, taps, padding=taps // 2, groups=256), nn.Conv1d(256, 256, 1), nn.ReLU())
            for taps in (33, 39, 51, 63, 75)
        )
        super().__init__(nn.Conv1d(80, 256, 1), *itertools.chain(*blocks), nn.Conv1d(256, 29, 1))


class WideHeads(nn.Module):
    """As in Stable Diffusion 1.5: eight heads of 40, 80 and 160 features, on ever fewer pixels."""

    def __init__(self) -> None:
        super().__init__()
        steps = (3, 320, 8), (320, 640, 2), (640, 1280, 2)
        self.shrink = nn.ModuleList(nn.Conv2d(narrow, wide, stride, stride) for narrow, wide, stride in steps)
        self.norms = nn.ModuleList(nn.LayerNorm(wide) for _, wide, _ in steps)
        self.project = nn.ModuleList(nn.Linear(wide, 3 * wide) for _, wide, _ in steps)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        for shrink, norm, project in zip(self.shrink, self.norms, self.project, strict=True):
            features = shrink(features)
            batch, width = features.shape[:2]
            heads = project(norm(features.flatten(2).transpose(1, 2))).reshape(batch, -1, 3, 8, width // 8)
            mixed = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4).unbind())
            features = features + mixed.transpose(2, 3).reshape(features.shape)
        return features
