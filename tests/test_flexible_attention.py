"""FlexAttention, and attention on jagged tensors, against plain attention on the CPU."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import peak_growth, put, sample
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_xlite.lowering.rules import attention

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTH = 40
TIERS = pytest.mark.parametrize(
    "tier", [contextlib.nullcontext, torch.xlite.strict], ids=["first", "strict"]
)


def window(batch, head, query, key):
    return (query >= key) & (query - key < 9)


@TIERS
@pytest.mark.parametrize("compiled", [False, True])
def test_scores_masks_and_gradients(tier, compiled):
    def flexibly(q, k, v, slopes):
        def alibi(score, batch, head, query, key):
            return score.tanh() + slopes[head] * (key - query)

        mask = create_block_mask(window, None, None, LENGTH, LENGTH, "xlite")
        attend = torch.compile(flex_attention, fullgraph=True) if compiled else flex_attention
        return attend(q, k, v, alibi, mask, enable_gqa=True)

    def plainly(q, k, v, slopes):
        key, (k, v) = torch.arange(LENGTH), (x.repeat_interleave(2, 1) for x in (k, v))
        scores = (q @ k.mT / math.sqrt(8)).tanh() + slopes[:, None, None] * (key - key[:, None])
        return scores.where(window(0, 0, key[:, None], key), -math.inf).softmax(-1) @ v

    def run(function, device):
        shapes = (2, 4, LENGTH, 8), (2, 2, LENGTH, 8), (2, 2, LENGTH, 8), (4,)
        inputs = [sample(*s, seed=i).to(device).requires_grad_() for i, s in enumerate(shapes)]
        y = function(*inputs)
        return put((y, *torch.autograd.grad(y, inputs, inputs[0].detach())), "cpu")

    with tier(), mock.patch.multiple(attention, MAX_SCORES=1, MIN_LOOPED=16):
        torch.testing.assert_close(
            run(flexibly, "xlite"), run(plainly, "cpu"), atol=1e-4, rtol=1e-5
        )


def test_flex_attention_takes_linear_memory():
    q = sample(1, 1, 4096, 4).to("xlite").requires_grad_()
    with mock.patch.object(attention, "MAX_SCORES", 1 << 20):
        _, growth = peak_growth(lambda: flex_attention(q, q, q).sum().backward())
    assert growth < 4096**2  # Of 4.


def test_flex_attention_under_autocast():
    q = sample(1, 2, 9, 4)
    with torch.autocast("xlite", torch.bfloat16):
        actual = flex_attention(*[q.to("xlite")] * 3).cpu()
    expected = F.scaled_dot_product_attention(*[q.bfloat16()] * 3)
    torch.testing.assert_close(actual, expected, atol=2**-6, rtol=2**-6)


@TIERS
@pytest.mark.parametrize("causal", [False, True])
def test_jagged_attention(tier, causal):
    def attend(x):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=causal).transpose(
            1, 2
        )

    parts = [sample(length, 8, seed=length).requires_grad_() for length in (3, 7, 1)]
    expected = [attend(x[None])[0] for x in parts]
    with tier():
        moved = put(parts, "xlite")
        actual = attend(torch.nested.as_nested_tensor(moved, layout=torch.jagged))
        grads = torch.autograd.grad(actual.values().square().sum(), moved)
        torch.testing.assert_close(put(actual.unbind(), "cpu"), tuple(expected))
        torch.testing.assert_close(
            put(grads, "cpu"), torch.autograd.grad(torch.cat(expected).square().sum(), parts)
        )


@TIERS
def test_jagged_layers_and_padding(tier):
    def run(device):
        parts = [sample(n, 4, seed=n).to(device).requires_grad_() for n in (3, 5, 1)]
        x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
        y = F.layer_norm(F.linear(x, sample(4, 4).to(device)), [4]).softmax(1)
        padded = y.to_padded_tensor(7.0)
        return put((padded, y.sum(1), *torch.autograd.grad(padded.square().sum(), parts)), "cpu")

    with tier():
        torch.testing.assert_close(run("xlite"), run("cpu"))
