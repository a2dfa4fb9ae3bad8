"""Networks for images that transformers does not have, after their papers."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def unit(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, act: type[nn.Module] = nn.SiLU
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), act())


def classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def mobilenet_v3() -> nn.Module:
    layers, width = [unit(3, 16, 3, 2, act=nn.Hardswish)], 16
    blocks = [(3, 16, 16, 2), (3, 72, 24, 2), (3, 88, 24, 1), (5, 96, 40, 2), (5, 240, 40, 1), (5, 120, 48, 1)]
    for kernel, hidden, outputs, stride in [*blocks, (5, 288, 96, 2), (5, 576, 96, 1)]:
        act = nn.ReLU if kernel == 3 else nn.Hardswish
        squeezed = nn.AdaptiveAvgPool2d(1), nn.Conv2d(hidden, hidden // 4, 1), nn.ReLU()
        parts = [unit(width, hidden, act=act), unit(hidden, hidden, kernel, stride, hidden, act)]
        parts += [Gate(*squeezed, nn.Conv2d(hidden // 4, hidden, 1), nn.Hardsigmoid())] * (outputs != 24)
        parts.append(unit(hidden, outputs, act=nn.Identity))
        layers.append((Residual if (width, stride) == (outputs, 1) else nn.Sequential)(*parts))
        width = outputs
    return nn.Sequential(*layers, unit(width, 576, act=nn.Hardswish), *classifier(576))


class Shuffling(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, self.stride = outputs // 2, 1 + (inputs != outputs)

        def separable(width: int) -> list[nn.Module]:
            return [unit(width, width, 3, self.stride, width, nn.Identity), unit(width, half, act=nn.ReLU)]

        self.side = nn.Sequential(*separable(inputs) if self.stride == 2 else ())
        self.main = nn.Sequential(unit(inputs if self.stride == 2 else half, half, act=nn.ReLU), *separable(half))

    def forward(self, x: Tensor) -> Tensor:
        side, main = (x, x) if self.stride == 2 else x.chunk(2, 1)
        both = torch.cat([self.side(side), self.main(main)], 1)
        batch, channels, height, width = both.shape
        return both.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(both.shape)


def shufflenet() -> nn.Module:
    widths = [24, *[116] * 3, *[232] * 5, *[464] * 3]
    stem = unit(3, 24, 3, 2, act=nn.ReLU), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *map(Shuffling, widths, widths[1:]), unit(464, 1024, act=nn.ReLU), *classifier(1024))


def restyler() -> nn.Module:
    def normed(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Module:
        return nn.Sequential(layer, nn.InstanceNorm2d(layer.out_channels, affine=True), nn.ReLU())

    def mirrored(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
        return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, padding_mode="reflect")

    down = [normed(mirrored(*each)) for each in ((3, 16, 7), (16, 32, 3, 2), (32, 64, 3, 2))]
    middle = [Residual(normed(mirrored(64, 64, 3)), normed(mirrored(64, 64, 3))) for _ in range(3)]
    up = [normed(nn.ConvTranspose2d(width, width // 2, 4, 2, 1)) for width in (64, 32)]
    return nn.Sequential(*down, *middle, *up, mirrored(16, 3, 7), nn.Tanh())


class UNet(nn.Module):
    """Gives each pixel's scores, and its class."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            convolutions = (nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
            return nn.Sequential(*(nn.Sequential(each, nn.GroupNorm(8, outputs), nn.SiLU()) for each in convolutions))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        skipped = [self.down[0](x)]
        for block in self.down[1:]:
            skipped.append(block(functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), widen(x)], 1))
        scores = self.head(x)
        return scores, scores.argmax(1)


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = unit(inputs, outputs), unit(3 * half, outputs)
        self.block = Residual(unit(half, half, 3), unit(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([*parts, self.block(parts[1])], 1))


class Detector(nn.Module):
    """As YOLOv8: gives [batch, anchor, 4] corners as shares of the image, and [batch, class, anchor] scores."""

    BINS, CLASSES = 16, 20

    def __init__(self) -> None:
        super().__init__()
        stages = [nn.Sequential(unit(n // 2, n, 3, 2), CrossStage(n, n)) for n in (32, 64, 128, 256)]
        self.stem, self.stages = nn.Sequential(unit(3, 16, 3, 2), stages[0]), nn.ModuleList(stages[1:])
        self.narrow, self.pooled = unit(256, 128), unit(512, 256)
        self.necks = nn.ModuleList(CrossStage(3 * n, n) for n in (128, 64))
        outputs = 4 * self.BINS + self.CLASSES
        self.heads = nn.ModuleList(nn.Sequential(unit(n, 64, 3), nn.Conv2d(64, outputs, 1)) for n in (256, 128, 64))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps.pop())]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        levels = [self.pooled(torch.cat(pools, 1))]
        for neck in self.necks:
            levels.append(neck(torch.cat([functional.interpolate(levels[-1], scale_factor=2.0), maps.pop()], 1)))
        found = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        bins, scores = found.split([4 * self.BINS, self.CLASSES], 1)
        shares = bins.reshape(bins.shape[0], 4, self.BINS, -1).transpose(1, 2).softmax(1)
        before, after = functional.conv2d(shares, torch.arange(self.BINS).view(1, -1, 1, 1) / 64)[:, 0].chunk(2, 1)
        centres = torch.cat([pixel_centres(level).flatten(1) for level in levels], 1)
        return torch.cat([centres - before, centres + after], 1).transpose(1, 2), scores.sigmoid()


def pixel_centres(image: Tensor) -> Tensor:
    """[2, height, width]: x and y, from 0 to 1."""
    rows, columns = ((torch.arange(size, dtype=torch.float32) + 0.5) / size for size in image.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1])


class Sampler(nn.Module):
    """As RT-DETR's decoder: the best pixels become queries, which sample the map around them."""

    WIDTH, HEADS, POINTS, QUERIES = 128, 4, 8, 100

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.backbone = nn.Sequential(*(unit(a, b, 3, 2, act=nn.ReLU) for a, b in ((3, 16), (16, 32), (32, width))))
        self.score, self.box = nn.Linear(width, 1), nn.Linear(width, 4)
        self.aims = nn.ModuleList(nn.Linear(width, self.HEADS * self.POINTS * 3) for _ in range(3))
        self.mixes = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        image = self.backbone(x)
        counts = torch.ones_like(image[:, :1])
        image = image + (counts.cumsum(2) * 0.1).sin() + (counts.cumsum(3) * 0.1).cos()
        pixels, heads = image.flatten(2).transpose(1, 2), image.unflatten(1, (self.HEADS, -1)).flatten(0, 1)
        best = self.score(pixels)[..., 0].topk(self.QUERIES).indices
        queries = pixels.gather(1, best[..., None].expand(-1, -1, self.WIDTH))
        centres = pixel_centres(image).flatten(1).T[best]
        for aim, mix in zip(self.aims, self.mixes, strict=True):
            aims = aim(queries).unflatten(2, (self.HEADS, self.POINTS, 3)).transpose(1, 2)
            grid = (2 * centres[:, None, :, None] - 1 + 0.05 * aims[..., :2]).flatten(0, 1)
            weights = aims[..., 2].softmax(-1).flatten(0, 1)[:, None]
            seen = (functional.grid_sample(heads, grid, align_corners=False) * weights).sum(-1)
            queries = mix(queries + seen.reshape(-1, self.WIDTH, self.QUERIES).transpose(1, 2))
        boxes = self.box(queries).sigmoid()
        boxes[..., :2] = 0.1 * boxes[..., :2] + centres
        return boxes
