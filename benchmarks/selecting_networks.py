"""Networks that rank their results, or add them up at given places."""

import torch
from torch import nn
from torch.nn import functional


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
    """A graph network, in which each node sums what its neighbours send. A mesh's edges are constant."""

    def __init__(self, edges: torch.Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("edges", edges)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, features: torch.Tensor, edges: torch.Tensor | None = None) -> torch.Tensor:
        senders, receivers = (self.edges if edges is None else edges).unbind()
        for layer in self.layers:
            own = layer(features)
            sent = own[:, senders]
            features = (own.scatter_add(1, receivers[None, :, None].expand_as(sent), sent) / 4).relu()
        return features
