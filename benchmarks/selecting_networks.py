"""Networks that rank their results, or add them up at given places."""

import torch
from torch import nn
from torch.nn import functional

_NEIGHBOURS = 10


class Centres(nn.Module):
    """As in CenterNet: the hundred highest peaks in the heat maps of eighty classes."""

    def __init__(self) -> None:
        super().__init__()
        self.heat = nn.Sequential(
            nn.Conv2d(3, 64, 4, 4),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 80, 1),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        heat = self.heat(pixels)
        peaks = heat * (heat == functional.max_pool2d(heat, 3, 1, 1))
        return peaks.flatten(1).topk(100)[0]


class Messages(nn.Module):
    """A graph network: each frame of a spectrogram is a node, which sums what its random neighbours send."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.randint(nodes, (2, _NEIGHBOURS * nodes)))
        self.layers = nn.ModuleList(nn.Linear(width, 64) for width in (80, 64, 64))

    def forward(self, spectra: torch.Tensor) -> torch.Tensor:
        features = spectra.transpose(1, 2)
        for layer in self.layers:
            own = layer(features)
            sent = own[:, self.edges[0]]
            features = (own.scatter_add(1, self.edges[1][None, :, None].expand_as(sent), sent) / 4).relu()
        return features
