"""The steps that `make bench` times. Every backend runs this same source.

The models are Transformers' own, from their public configurations, with random weights. A workload
takes a setting and gives a step, which returns one number.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

Step = Callable[[], float]


class Setting(NamedTuple):
    device: str
    large: bool
    compiled: Callable[[Any], Any] = lambda function: function
    """What a peer does to a module or a function, such as `torch.compile`."""
    bfloat16: bool = False
    fused: bool | None = None
    """The optimizer's option."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, self.bfloat16)


class First(nn.Module):
    """A model's first result. With labels, that is its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.model(x, **({} if labels is None else {"labels": labels}))[0]


def training(setting: Setting, model: nn.Module, *inputs: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.to(setting.device).parameters(), 1e-5, fused=setting.fused)
    with_loss = setting.compiled(First(model).train())

    def step() -> float:
        optimizer.zero_grad()
        with setting.autocast():
            loss = with_loss(*(x.to(setting.device) for x in inputs))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def inference(setting: Setting, model: nn.Module, x: Tensor) -> Step:
    model = setting.compiled(First(model).to(setting.device).eval())

    @torch.no_grad()
    def step() -> float:
        with setting.autocast():
            return model(x.to(setting.device)).cpu()[-1].float().abs().mean().item()

    return step


def smollm(**options: Any) -> hf.LlamaConfig:
    """SmolLM2-135M."""
    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return hf.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, **options)


def tokens(*shape: int) -> Tensor:
    return torch.randint(3, 30_000, shape)


def images(count: int) -> Tensor:
    return torch.randn(count, 3, 224, 224)


def minilm(setting: Setting) -> Step:
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return inference(
        setting, hf.BertModel(config), tokens(16, 128) if setting.large else tokens(1, 24)
    )


def bert(setting: Setting) -> Step:
    return inference(setting, hf.BertModel(hf.BertConfig()), tokens(8 if setting.large else 1, 128))


def llama_prefill(setting: Setting) -> Step:
    return inference(
        setting, hf.LlamaModel(smollm(use_cache=False)), tokens(1, 2048 if setting.large else 64)
    )


def vit(setting: Setting) -> Step:
    return inference(setting, hf.ViTModel(hf.ViTConfig()), images(4 if setting.large else 1))


def resnet50(setting: Setting) -> Step:
    model = hf.ResNetForImageClassification(hf.ResNetConfig())
    return inference(setting, model, images(8 if setting.large else 1))


def mobilenet(setting: Setting) -> Step:
    # With the default, the activations of random weights would vanish.
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(initializer_range=0.2))
    return inference(setting, model, images(8 if setting.large else 1))


def llama_training(setting: Setting) -> Step:
    batch = tokens(1, 1024 if setting.large else 128)
    return training(setting, hf.LlamaForCausalLM(smollm(use_cache=False)), batch, batch)


def bert_training(setting: Setting) -> Step:
    batch, model = (
        tokens(8, 128) if setting.large else tokens(2, 64),
        hf.BertForSequenceClassification(hf.BertConfig()),
    )
    return training(setting, model, batch, batch[:, 0] % 2)


def mobilenet_training(setting: Setting) -> Step:
    count, config = 8 if setting.large else 2, hf.MobileNetV2Config(classifier_dropout_prob=0.0)
    return training(
        setting,
        hf.MobileNetV2ForImageClassification(config),
        images(count),
        torch.arange(count) % 2,
    )


def decoding(setting: Setting) -> Step:
    """The default `generate`, for 24 tokens after a short or a long prompt."""
    dtype, prompt = (
        torch.bfloat16 if setting.bfloat16 else torch.float32,
        tokens(1, 256 if setting.large else 4),
    )
    model, prompt = (
        hf.LlamaForCausalLM(smollm()).to(setting.device, dtype).eval(),
        prompt.to(setting.device),
    )
    options = {
        "min_new_tokens": 24,
        "max_new_tokens": 24,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generate = functools.partial(
        model.generate, prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options
    )
    return lambda: generate().logits[0].abs().mean().item()


def pinn(setting: Setting) -> Step:
    """A network that is trained on its own second derivative."""
    layers = [nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
    model, points = (
        nn.Sequential(*layers).to(setting.device),
        torch.rand(16384 if setting.large else 1024, 1),
    )
    optimizer, x = (
        torch.optim.Adam(model.parameters(), fused=setting.fused),
        points.to(setting.device).requires_grad_(),
    )

    def step() -> float:
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        (loss := (curvature + x.sin()).square().mean()).backward()
        optimizer.step()
        return loss.item()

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
    kind: str
    """Inference, training, decoding, or numerical, which is no part of the headline."""
    tolerance: float = 1e-3
    """How far the backends' results may differ, relatively. Random streams are not shared."""
    bfloat16: bool = False
    """Whether it also runs in that type."""


WORKLOADS = {
    workload.make.__name__: workload
    for workload in [
        Workload(minilm, "inference"),
        Workload(bert, "inference", bfloat16=True),
        Workload(llama_prefill, "inference"),
        Workload(vit, "inference"),
        Workload(resnet50, "inference"),
        Workload(mobilenet, "inference"),
        Workload(llama_training, "training", bfloat16=True),
        Workload(bert_training, "training", 0.3),
        Workload(mobilenet_training, "training", 5e-2),
        Workload(decoding, "decoding", bfloat16=True),
        Workload(pinn, "numerical"),
        Workload(stencil, "numerical"),
        Workload(monte_carlo, "numerical", 3e-2),
        Workload(shuffle, "numerical", 3e-2),
    ]
}
