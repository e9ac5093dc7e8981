"""Two kinds of network that neither timm nor transformers has."""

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
