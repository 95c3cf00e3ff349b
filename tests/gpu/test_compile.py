"""Compiles for an H100 that is not there, down to PTX. `make test-gpu-compile` runs this."""

import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from conformance.calls import DENSE
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies
from op_graphs import graphs_of_entry
from support import graphs_of
from torch.testing._internal.common_utils import DeterministicGuard

from torch_xlite.backends.gpu.backend import GpuBackend
from torch_xlite.compiler import blocks, build

pytestmark = pytest.mark.filterwarnings("ignore")


@functools.cache
def h100():
    config = Path(__file__).with_name("h100.txt").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return GpuBackend(0, topology.devices[0])


def lowered(graph):
    # JAX would ask the device for these.
    found = {
        "check_compute_capability": lambda _: True,
        "is_cuda_compute_capability_equal": "9.0".__eq__,
    }
    with mock.patch.multiple(cudnn, **found, check_cudnn_version=lambda: 90700):
        return build.lower(graph, h100())[1]


def compiled(graph, **options):
    lowering = lowered(graph)
    return lowering.module.compile(lowering.options | options)


def graph_of(function, *shapes, dtype=torch.float32):
    inputs = [torch.ones(shape, dtype=dtype).to("xlite") for shape in shapes]
    kept = []
    return graphs_of(lambda: kept.append(function(*inputs)))[-1]


@pytest.fixture
def ptx(tmp_path):
    def of(graph):
        compiled(graph, xla_dump_to=str(tmp_path))
        return "".join(path.read_text() for path in tmp_path.glob("*.ptx"))

    return of


@pytest.mark.parametrize("op", DENSE, ids=lambda op: op.formatted_name)
def test_entry(op):
    for graph in graphs_of_entry(op):
        compiled(graph)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    "name", ["llama_training", "bert_training", "mobilenet_training", "decoding"]
)
def test_workload(name, bfloat16, monkeypatch):
    monkeypatch.syspath_prepend("benchmarks")
    from workloads import WORKLOADS, Setting

    step = WORKLOADS[name].make(Setting("xlite", large=False, bfloat16=bfloat16))
    graphs = sorted(graphs_of(step), key=lambda graph: -len(graph.signatures))[:2]
    assert graphs
    for part in dict.fromkeys(block.graph for graph in graphs for block in blocks.split(graph)):
        compiled(part)


def test_quotients_and_roots_are_exact(ptx):
    code = ptx(graph_of(lambda x, y: (x / y, x / 3, x.sqrt(), x.rsqrt(), 1 / y), 999, 999))
    assert "div.rn.f64" in code and "sqrt.rn.f64" in code
    assert not re.search(r"(div|sqrt|rcp)\.(full|approx)", code)


def test_a_product_is_rounded_before_the_next_sum(ptx):
    code = ptx(graph_of(lambda x, y: x * x - y * y, (), ()))
    # Each product is fused with a zero, and the difference is an instruction of its own.
    assert len(re.findall(r"(fma|mul)\.rn\.f32", code)) == 2
    assert re.search(r"sub(\.rn)?\.f32", code)


def test_a_nan_is_kept(ptx):
    code = ptx(graph_of(lambda x: (x.amax(), x.amin()), 999))
    assert "max.NaN.f32" in code and not re.search(r"(max|min)\.f32", code)


def attention_graph(length, dtype=torch.float32, **options):
    def step(*inputs):
        output = F.scaled_dot_product_attention(*(x.requires_grad_() for x in inputs), **options)
        return torch.autograd.grad(output, inputs, output.detach())

    with mock.patch("torch_xlite.backends.cpu.interpreter.run"):  # Only the graph is wanted.
        return graph_of(step, *[(4, 16, length, 64)] * 3, dtype=dtype)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_takes_linear_memory(dropout):
    graphs = (attention_graph(n, is_causal=True, dropout_p=dropout) for n in (4096, 8192))
    scratch = [compiled(graph).memory_analysis().temp_size_in_bytes for graph in graphs]
    assert scratch[1] <= 2.1 * scratch[0] and scratch[1] < 2 << 30  # All scores would take 16 GiB.


def test_attention_in_half_types_goes_to_cudnn():
    text = lowered(attention_graph(512, torch.bfloat16, is_causal=True)).module.as_text()
    assert "__cudnn$fmhaSoftmax" in text and "__cudnn$fmhaSoftmaxBackward" in text


def test_bfloat16_products_use_tensor_cores(ptx):
    graph = graph_of(torch.mm, (1024, 1024), (1024, 1024), dtype=torch.bfloat16)
    text = compiled(graph).as_text()
    assert re.search(r"mma\S*\.bf16\.bf16", ptx(graph)) or re.search(r"custom-call\(.*cublas", text)
    assert "f32[1024,1024]{1,0} convert(" not in text.partition("ENTRY")[2]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_tf32_only_when_allowed(kind, allowed):
    flags = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn.conv
    call = (
        (torch.mm, (512, 512), (512, 512)) if kind == "matmul" else (F.conv2d, *[(8, 32, 8, 8)] * 2)
    )
    before, flags.fp32_precision = flags.fp32_precision, "tf32" if allowed else "ieee"
    try:
        graph = graph_of(*call)
    finally:
        flags.fp32_precision = before
    assert ("highest" in compiled(graph).as_text().lower()) != allowed


@pytest.mark.parametrize("deterministic", [False, True])
def test_no_atomics_in_deterministic_mode(ptx, deterministic):
    def add(table, rows):
        return table.index_add(0, rows[:, 0].long(), rows)

    with DeterministicGuard(deterministic):
        graph = graph_of(add, (500, 64), (4000, 64))
    assert bool(re.search(r"\b(atom|red)\.", ptx(graph))) != deterministic


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_convolution(dtype):
    assert (
        "cudnn" in compiled(graph_of(F.conv2d, (2, 4, 9, 9), (3, 4, 3, 3), dtype=dtype)).as_text()
    )


def test_sizes_of_one():
    def select(x):
        return x.sort(), x.topk(1), x.argmax(1), x.median(1), torch.randperm(1, device=x.device)

    compiled(graph_of(select, (5, 1)))
