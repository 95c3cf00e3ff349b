"""Pretrained distilgpt2 on shapes that keep changing, beside eager CPU, from a cold cache."""

import copy
import os
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_xlite  # noqa: F401

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The history of computing began",
    "In a small village by the sea, there lived",
    "Scientists have recently discovered that the deepest parts of the ocean",
    "My favourite recipe",
]


def race(
    title: str, work: Callable[[Any, Any], Any], models: list[Any], items: Iterable[Any]
) -> None:
    """Give each item to each model in turn, and print the times of the first and of the rest."""
    torch.xlite.reset_metrics()
    times, same = [[] for _ in models], True
    for item in items:
        results = []
        for model, spent in zip(models, times):
            start = time.perf_counter()
            results.append(work(model, item))
            spent.append(time.perf_counter() - start)
        same &= torch.allclose(*results, rtol=1e-3)
    cpu, xlite = times
    settled, metrics = len(cpu) // 4, torch.xlite.metrics()
    print(
        f"{title}, CPU / xlite: first quarter {sum(cpu[:settled]):.2f} / "
        f"{sum(xlite[:settled]):.2f} s, the rest {sum(cpu[settled:]):.2f} / "
        f"{sum(xlite[settled:]):.2f} s; same results: {same}; {metrics.compiles} compiles, "
        f"{metrics.interpreted} tapes op by op, {sum(metrics.fallbacks.values())} fallbacks"
    )


def main() -> None:
    os.environ["XLITE_CACHE_DIR"] = ""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    on_cpu = AutoModelForCausalLM.from_pretrained(MODEL)
    models = [on_cpu, copy.deepcopy(on_cpu).to("xlite")]
    options = {"max_new_tokens": 32, "pad_token_id": tokenizer.eos_token_id}

    def generate(model: Any, prompt: str) -> torch.Tensor:
        batch = tokenizer(prompt, return_tensors="pt").to(model.device)
        return model.generate(**batch, **options).cpu().double()

    def generate_static(model: Any, prompt: str) -> torch.Tensor:
        batch = tokenizer(prompt, return_tensors="pt", padding="max_length", max_length=16)
        static = {"cache_implementation": "static", "disable_compile": True}
        return model.generate(**batch.to(model.device), **options, **static).cpu().double()

    optimizers = {model: torch.optim.AdamW(model.parameters(), lr=1e-5) for model in models}

    def fine_tune(model: Any, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.to(model.device)
        optimizers[model].zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizers[model].step()
        return loss.detach().cpu()

    race("generate", generate, models, PROMPTS)
    race("generate, static cache", generate_static, models, PROMPTS)
    lengths = random.Random(0).sample(range(16, 64), 16)
    race("fine-tune", fine_tune, models, [torch.randint(50000, (4, n)) for n in lengths])


if __name__ == "__main__":
    main()
