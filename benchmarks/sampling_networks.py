"""Networks that read their features at places which they compute."""

import torch
from torch import nn
from torch.nn import functional

_HEADS, _POINTS = 8, 4


def _stem(width: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 32, stride, stride), nn.ReLU(), nn.Conv2d(32, width, 3, padding=1))


class _DeformableLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.values, self.merge = nn.Linear(width, width), nn.Linear(width, width)
        self.offsets, self.weights = (
            nn.Linear(width, _HEADS * _POINTS * 2),
            nn.Linear(width, _HEADS * _POINTS),
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, queries: torch.Tensor, centres: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        batch, width, height, across = features.shape
        values = self.values(features.flatten(2).transpose(1, 2)).transpose(1, 2)
        values = values.reshape(batch * _HEADS, width // _HEADS, height, across)
        places = centres + 0.1 * self.offsets(queries).reshape(batch, -1, _HEADS, _POINTS, 2)
        samples = functional.grid_sample(values, places.transpose(1, 2).flatten(0, 1), align_corners=False)
        weights = self.weights(queries).reshape(batch, -1, _HEADS, _POINTS).softmax(-1)
        heads = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
        return self.norm(queries + self.merge(heads.reshape(batch, width, -1).transpose(1, 2)))


class DeformableDecoder(nn.Module):
    """As in RT-DETR: each head of 300 queries attends to four points of its own choice."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _stem(256, 8)
        self.queries = nn.Parameter(torch.randn(1, 300, 256))
        self.centres = nn.Parameter(2 * torch.rand(300, 2) - 1)
        self.layers = nn.ModuleList(_DeformableLayer(256) for _ in range(3))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, queries = self.stem(pixels), self.queries.expand(pixels.shape[0], -1, -1)
        for layer in self.layers:
            queries = layer(queries, self.centres[:, None, None], features)
        return queries


class RegionHead(nn.Module):
    """A two-stage detector's second stage, on 200 boxes of the first image."""

    def __init__(self) -> None:
        from torchvision.ops import RoIAlign  # the other networks must build without it

        super().__init__()
        self.align = RoIAlign(7, spatial_scale=1.0, sampling_ratio=2)
        self.stem, self.moves = _stem(128, 8), nn.Linear(128, 200 * 4)
        self.corners = nn.Parameter(torch.cat([18 * torch.rand(200, 2), 22 + 18 * torch.rand(200, 2)], 1))
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(128 * 49, 256), nn.ReLU(), nn.Linear(256, 91))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.stem(pixels)
        corners = self.corners + self.moves(features[0].mean((1, 2))).reshape(-1, 4).tanh()
        return self.head(self.align(features, functional.pad(corners, (1, 0))))


class Warper(nn.Module):
    """As between a video's frames: a coarse flow moves both the features and the picture."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.flow = _stem(32, 4), nn.Conv2d(32, 2, 3, padding=1)
        self.refine = nn.Conv2d(32, 2, 3, padding=1)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features = self.stem(pixels)
        flow = self.flow(features)
        flow = flow + self.refine(_warped(features, flow))
        return _warped(pixels, functional.interpolate(flow, scale_factor=4.0, mode="bilinear"))


def _warped(image: torch.Tensor, flow: torch.Tensor) -> torch.Tensor:
    down, across = (torch.linspace(-1, 1, int(size), device=flow.device) for size in image.shape[2:])
    places = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1) + 0.05 * flow.permute(0, 2, 3, 1)
    return functional.grid_sample(image, places.to(image.dtype), padding_mode="border", align_corners=True)
