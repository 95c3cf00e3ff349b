"""A toy of every causal language model in Transformers has the CPU's loss and gradients."""

import copy
import functools

import pytest
import torch
from support import put

pytest.importorskip("transformers")

import toy_models
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def step(model, architecture, device):
    """The loss and the gradient of each parameter that has one, on the CPU."""
    model = copy.deepcopy(model).to(device)
    loss = model(**put(toy_models.batch(architecture), device), use_cache=False).loss
    assert loss.device.type == device
    loss.backward()
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    return loss.detach().cpu(), gradients


@functools.cache
def on_cpu(architecture):
    """The toy with its loss and gradients, or the error that the CPU gives for it."""
    try:
        model = toy_models.toy(architecture)
        return model, *step(model, architecture, "cpu")
    except Exception as error:
        return error


def test_nearly_all_architectures_run_on_the_cpu():
    results = {name: on_cpu(name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    failures = {name: error for name, error in results.items() if isinstance(error, Exception)}
    assert len(failures) <= 0.03 * len(results), failures


@pytest.mark.parametrize("architecture", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_loss_and_gradients(architecture):
    if isinstance(found := on_cpu(architecture), Exception):
        pytest.skip(f"The toy does not run on the CPU: {found!r}")
    model, expected_loss, expected = found
    with torch.xlite.strict():
        loss, actual = step(model, architecture, "xlite")

    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    assert actual.keys() == expected.keys()
    # Some gradients cancel, as that of the keys' bias does, and hold only the others' rounding.
    noise = 1e-6 * max(gradient.abs().max().item() for gradient in expected.values())
    assert noise > 0
    for name, gradient in expected.items():
        atol = 1e-4 * gradient.abs().max().item() + noise
        torch.testing.assert_close({name: actual[name]}, {name: gradient}, rtol=0, atol=atol)
