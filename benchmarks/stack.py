"""Sparse, quantized, ragged and other special tensors beside the CPU, as users call them.

Each case gives a step for a device. Both run under default settings, after some steps to warm up.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import compare
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_xlite  # noqa: F401

Step = Callable[[], Any]


def sparse_embedding(device: str, rows: int = 1_000_000) -> Step:
    table, batches = (
        nn.Embedding(rows, 64, sparse=True, device=device),
        torch.randint(rows, (4096,)),
    )
    optimizer = torch.optim.SparseAdam(table.parameters())

    def step() -> float:
        optimizer.zero_grad()
        (loss := table(batches.to(device)).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def sparse_product(device: str, layout: torch.layout) -> Step:
    edges, x = torch.randint(50_000, (2, 500_000)), torch.randn(50_000, 64).to(device)
    matrix = torch.sparse_coo_tensor(edges, torch.rand(500_000)).coalesce()
    matrix = matrix.to_sparse(layout=layout).to(device)
    return lambda: (matrix @ x)[0, 0].item()


@functools.cache
def language_model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def decoding(device: str, kind: str | None) -> Step:
    from torchao import quantization as q

    model, prompt = copy.deepcopy(language_model()), torch.ones(1, 2, dtype=torch.long).to(device)
    configs = {
        "int8": q.Int8WeightOnlyConfig(),
        "int4": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
        "dynamic": q.Int8DynamicActivationInt8WeightConfig(),
    }
    if kind:
        q.quantize_(model, configs[kind])
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "attention_mask": prompt}
    return functools.partial(model.to(device).generate, prompt, **options)


def flexible(device: str) -> Step:
    q = torch.randn(1, 8, 2048, 64).to(device)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 2048, 2048, device)
    return lambda: flex_attention(q, q, q, _relative, mask)[0, 0, 0, 0].item()


def _relative(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return score + (key - query) * 0.1


def jagged(device: str) -> Step:
    parts = [torch.randn(int(length), 8, 64) for length in torch.randint(16, 256, (32,))]
    q = torch.nested.nested_tensor(parts, layout=torch.jagged, device=device).transpose(1, 2)
    return lambda: F.scaled_dot_product_attention(q, q, q).values()[0, 0, 0].item()


def padded_encoder(device: str) -> Step:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    x, padding = torch.randn(16, 64, 256), torch.arange(64) >= torch.randint(32, 65, (16, 1))
    run = functools.partial(encoder.eval().to(device), x.to(device), None, padding.to(device))
    return torch.no_grad()(lambda: run()[0, 0, 0].item())


def scanning(device: str) -> Step:
    xs, weight = torch.randn(1000, 32).to(device), torch.randn(32, 32).to(device)

    def combine(state: Any, x: Any) -> Any:
        return (state @ weight + x).tanh(), state.sum()

    return lambda: scan(combine, xs[0], xs)[1][-1].item()


def queue(device: str) -> Step:
    x, channel = torch.randn(4096).to(device), torch.multiprocessing.SimpleQueue()
    return lambda: (channel.put(x.clone()), channel.get())


CASES: dict[str, Callable[[str], Step]] = {
    "SparseAdam: 4,096 of 100,000 rows": functools.partial(sparse_embedding, rows=100_000),
    "SparseAdam: 4,096 of 1,000,000 rows": sparse_embedding,
    "COO product: 500,000 entries by 64 columns": functools.partial(
        sparse_product, layout=torch.sparse_coo
    ),
    "CSR product: the same": functools.partial(sparse_product, layout=torch.sparse_csr),
    **{
        f"SmolLM2-135M, 8 tokens: {kind or 'bfloat16'}": functools.partial(decoding, kind=kind)
        for kind in (None, "int8", "int4", "dynamic")
    },
    "`flex_attention`: 8 heads of 2,048": flexible,
    "Jagged attention: 32 sequences": jagged,
    "`TransformerEncoder` with padding": padded_encoder,
    "`scan`: 1,000 small steps": scanning,
    "A tensor of 16 KiB through a queue": queue,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Step | CPU, ms | xlite, ms | Speed-up |\n|---|---|---|---|")
    for name, make in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            steps = {device: (torch.manual_seed(0), make(device))[1] for device in ("cpu", "xlite")}
            cpu, xlite = compare(steps, 0.3).values()
            print(
                f"| {name} | {cpu * 1e3:.2f} | {xlite * 1e3:.2f} | {cpu / xlite:.2f} |", flush=True
            )
