"""Ordinary PyTorch models, with nothing in them that knows of a backend."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Cache = tuple[Tensor, Tensor]


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, width: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.heads, self.causal = max(width // 64, 1), causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        at: Tensor | None = None,
    ) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if cache is not None:
            k, v = cache[0].index_copy_(2, at, k), cache[1].index_copy_(2, at, v)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal and mask is None)
        x = x + self.dropout(self.out(y.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class Transformer(nn.Module):
    """GPT if causal, and BERT if not."""

    def __init__(
        self, layers: int, width: int, vocabulary: int, outputs: int, causal: bool, dropout: float
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        self.blocks = nn.ModuleList(Block(width, causal, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, outputs, bias=False)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        caches: list[Cache] | None = None,
        at: Tensor | None = None,
    ) -> Tensor:
        at = torch.arange(tokens.size(1), device=tokens.device) if at is None else at
        x = self.tokens(tokens) + self.positions(at)
        for index, block in enumerate(self.blocks):
            x = block(x, mask, caches and caches[index], at)
        return self.head(self.norm(x))


class ViT(nn.Module):
    def __init__(self, layers: int, width: int, image: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn((image // 16) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(Block(width, False, 0.0) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.summary.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.blocks(x)[:, 0])


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def classifier(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def resnet(widths: list[int]) -> nn.Module:
    """One residual block for each width, which halves the image where the width grows."""
    layers = [conv(3, widths[0], 3), nn.ReLU()]
    for inputs, outputs in zip([widths[0], *widths], widths):
        stride = 1 if inputs == outputs else 2
        body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        layers += [Residual(body, conv(inputs, outputs, 1, 2) if stride == 2 else None), nn.ReLU()]
    return nn.Sequential(*layers, *classifier(widths[-1], 10))


def mobilenet() -> nn.Module:
    """MobileNetV2 (Sandler et al., 2018)."""
    layers, inputs = [conv(3, 32, 3, 2), nn.ReLU6()], 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = inputs if outputs == 16 else 6 * inputs
            expand = [conv(inputs, wide, 1), nn.ReLU6()] if wide != inputs else []
            depthwise = [conv(wide, wide, 3, stride, groups=wide), nn.ReLU6()]
            body = nn.Sequential(*expand, *depthwise, conv(wide, outputs, 1))
            layers.append(Residual(body) if inputs == outputs else body)
            inputs = outputs
    return nn.Sequential(*layers, conv(inputs, 1280, 1), nn.ReLU6(), *classifier(1280, 1000))


def mlp(width: int) -> nn.Module:
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


class Recurrent(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])
