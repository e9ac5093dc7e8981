"""A detector with the shape of YOLOv8n: split-and-concatenate stages, a feature pyramid, binned boxes."""

import torch
from torch import nn
from torch.nn import functional

_BINS = 16
_CLASSES = 80


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter = _conv(inputs, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = _conv((2 + depth) * half, outputs)

    def forward(self, *sources: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(torch.cat(sources, 1) if len(sources) > 1 else sources[0]).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


def _head(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        _conv(inputs, outputs, 3), _conv(outputs, outputs, 3), nn.Conv2d(outputs, outputs, 1)
    )


def _doubled(features: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(features, scale_factor=2.0)


class Detector(nn.Module):
    """Returns (batch, 4 + classes, anchors): box centres and sizes in pixels, then class scores."""

    def __init__(self) -> None:
        super().__init__()
        self.to_eighth = nn.Sequential(
            _conv(3, 16, 3, 2),
            _conv(16, 32, 3, 2),
            _Stage(32, 32, 1, True),
            _conv(32, 64, 3, 2),
            _Stage(64, 64, 2, True),
        )
        self.to_sixteenth = nn.Sequential(_conv(64, 128, 3, 2), _Stage(128, 128, 2, True))
        self.to_smallest = nn.Sequential(_conv(128, 256, 3, 2), _Stage(256, 256, 1, True), _conv(256, 128))
        self.after_pools = _conv(512, 256)
        self.upward = nn.ModuleList([_Stage(384, 128), _Stage(192, 64)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.downward = nn.ModuleList([_Stage(192, 128), _Stage(384, 256)])
        self.box_heads = nn.ModuleList(_head(width, 4 * _BINS) for width in (64, 128, 256))
        self.class_heads = nn.ModuleList(_head(width, _CLASSES) for width in (64, 128, 256))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        large = self.to_eighth(images)
        middle = self.to_sixteenth(large)
        pools = [self.to_smallest(middle)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        small = self.after_pools(torch.cat(pools, 1))
        middle = self.upward[0](_doubled(small), middle)
        large = self.upward[1](_doubled(middle), large)
        middle = self.downward[0](self.shrink[0](large), middle)
        small = self.downward[1](self.shrink[1](middle), small)
        return torch.cat([self._decode(*level) for level in enumerate((large, middle, small))], 2)

    def _decode(self, level: int, features: torch.Tensor) -> torch.Tensor:
        batch, _, height, width = features.shape
        like = {"dtype": features.dtype, "device": features.device}
        bins = self.box_heads[level](features).reshape(batch, 4, _BINS, height * width).softmax(2)
        before, after = (bins * torch.arange(_BINS, **like)[:, None]).sum(2).chunk(2, 1)
        rows, columns = torch.meshgrid(
            torch.arange(height, **like), torch.arange(width, **like), indexing="ij"
        )
        anchors = torch.stack([columns, rows]).flatten(1) + 0.5
        boxes = torch.cat([anchors + (after - before) / 2, before + after], 1) * (8 << level)
        return torch.cat([boxes, self.class_heads[level](features).flatten(2).sigmoid()], 1)
