"""The whole steps that `make bench` times. Every backend runs this same source.

A workload takes a device, whether to use its large size, and `compiled`, which is `torch.compile`
for Inductor and does nothing for the others. It gives a step, which returns one number.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import models
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], float]


class Setting(NamedTuple):
    device: str
    large: bool
    compiled: Callable[[Any], Any]
    bfloat16: bool = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, self.bfloat16)


def training(setting: Setting, model: nn.Module, inputs: Tensor, labels: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.to(setting.device).parameters(), lr=1e-4)
    model = setting.compiled(model)

    def step() -> float:
        optimizer.zero_grad()
        with setting.autocast():
            logits = model(inputs.to(setting.device))
            loss = F.cross_entropy(logits.flatten(0, -2), labels.to(setting.device).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def inference(setting: Setting, model: nn.Module, *inputs: Tensor) -> Step:
    model = setting.compiled(model.to(setting.device).eval())

    @torch.no_grad()
    def step() -> float:
        with setting.autocast():
            output = model(*(x.to(setting.device) for x in inputs))
        return output.cpu()[-1].float().abs().mean().item()

    return step


def mlp_train(setting: Setting) -> Step:
    batch, width = (512, 2048) if setting.large else (128, 256)
    return training(setting, models.mlp(width), torch.randn(batch, 784), torch.randint(10, [batch]))


def gpt_train(setting: Setting) -> Step:
    layers, width, shape = (4, 512, (4, 256)) if setting.large else (4, 128, (8, 64))
    model = models.Transformer(layers, width, 2048, 2048, causal=True, dropout=0.1)
    return training(setting, model, torch.randint(2048, shape), torch.randint(2048, shape))


def resnet_train(setting: Setting) -> Step:
    widths = [64, 128, 256, 512] if setting.large else [16, 32, 64]
    images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, [32])
    return training(setting, models.resnet(widths), images, labels)


def lstm_train(setting: Setting) -> Step:
    width, shape = (512, (32, 64)) if setting.large else (128, (16, 50))
    model = models.Recurrent(width, 256)
    return training(setting, model, torch.randint(256, shape), torch.randint(256, shape))


def gpt_infer(setting: Setting) -> Step:
    layers, width, shape = (6, 768, (1, 512)) if setting.large else (4, 256, (1, 64))
    model = models.Transformer(layers, width, 2048, 2048, causal=True, dropout=0.1)
    return inference(setting, model, torch.randint(2048, shape))


def bert_infer(setting: Setting) -> Step:
    layers, width, (batch, length) = (6, 768, (8, 128)) if setting.large else (4, 256, (4, 32))
    model = models.Transformer(layers, width, 8192, 2, causal=False, dropout=0.1)
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1, 1, 1))
    return inference(setting, model, torch.randint(8192, (batch, length)), mask)


def vit_infer(setting: Setting) -> Step:
    layers, width, batch = (6, 384, 8) if setting.large else (4, 192, 1)
    return inference(setting, models.ViT(layers, width, 224), torch.randn(batch, 3, 224, 224))


def mobilenet_infer(setting: Setting) -> Step:
    batch, side = (8, 224) if setting.large else (1, 160)
    return inference(setting, models.mobilenet(), torch.randn(batch, 3, side, side))


def generate(setting: Setting) -> Step:
    """Sixteen greedy tokens with a cache of fixed size, each read as it is made."""
    (layers, width), device = (6, 768) if setting.large else (4, 256), setting.device
    model = models.Transformer(layers, width, 2048, 2048, causal=True, dropout=0.0)
    model = setting.compiled(model.to(device).eval())
    size = (1, width // 64, 128, 64)
    caches = [tuple(torch.zeros(size, device=device) for _ in "kv") for _ in range(layers)]
    places = torch.arange(128, device=device)

    @torch.no_grad()
    def step() -> float:
        token, text = torch.ones(1, 1, dtype=torch.int64, device=device), []
        for position in range(16):
            at = torch.tensor([position], device=device)
            token = model(token, (places <= at)[None], caches, at).argmax(-1)
            text.append(token.item())
        return sum(text)

    return step


def stencil(setting: Setting) -> Step:
    side = 2048 if setting.large else 256
    heat = torch.rand(side, side).to(setting.device)

    @setting.compiled
    def sweep(u: Tensor) -> None:
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])

    def step() -> float:
        for _ in range(10):
            sweep(heat)
        return heat[side // 2].sum().item()

    return step


def monte_carlo(setting: Setting) -> Step:
    paths = 4_000_000 if setting.large else 100_000

    @setting.compiled
    def price() -> Tensor:
        final = 100 * torch.exp(0.03 + 0.2 * torch.randn(paths, device=setting.device))
        return (final - 100).clamp(min=0).mean()

    return lambda: price().item()


def shuffle(setting: Setting) -> Step:
    count = 3_000_000 if setting.large else 50_000
    data = torch.rand(count).to(setting.device)
    shuffled = setting.compiled(lambda: data[torch.randperm(count, device=setting.device)])
    return lambda: shuffled().cpu()[: count // 2].mean().item()


class Workload(NamedTuple):
    make: Callable[[Setting], Step]
    tolerance: float = 1e-4
    """How far the backends' first results may differ, relatively. Random streams are not shared."""
    transformer: bool = False


WORKLOADS = {
    workload.make.__name__: workload
    for workload in [
        Workload(mlp_train),
        Workload(gpt_train, 1e-2, transformer=True),
        Workload(resnet_train),
        Workload(lstm_train),
        Workload(gpt_infer, transformer=True),
        Workload(bert_infer, transformer=True),
        Workload(vit_infer, transformer=True),
        Workload(mobilenet_infer),
        Workload(generate),
        Workload(stencil),
        Workload(monte_carlo, 3e-2),
        Workload(shuffle, 3e-2),
    ]
}
