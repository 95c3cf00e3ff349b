"""An exported function gives PyTorch's answers in JAX, where there may be no torch."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import filled, run_script, sample
from torch import nn

WITHOUT_TORCH = """
    import pathlib, sys
    sys.modules["torch"] = None
    import jax, numpy as np
    folder = pathlib.Path({folder!r})
    exported = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
    np.savez(folder / "results", **exported.call(**np.load(folder / "inputs.npz")))
"""


def check_in_another_process(model, folder, tolerance, **inputs):
    (folder / "program").write_bytes(torch.xlite.export(model, **inputs).serialize())
    np.savez(folder / "inputs", **inputs)
    run_script(WITHOUT_TORCH.format(folder=str(folder)))
    actual, expected = np.load(folder / "results.npz"), model(**inputs)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value.detach(), rtol=0, atol=tolerance)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.lstm, self.scale = nn.LSTM(4, 3, batch_first=True), torch.tensor(2.0)

    def forward(self, tokens, bias):
        x = self.embedding(tokens) * self.scale + torch.tensor([1.0, 2, 3, 4], device=tokens.device)
        x = self.lstm(self.layer(self.norm(x.mT).mT))[0] + bias
        return {"tags": x.argmax(-1), "scores": x[:, 1:].softmax(-1)}


def test_a_module_runs_without_torch(tmp_path):
    model, tokens = filled(Tagger()).eval(), torch.tensor([[1, 5, 8], [0, 2, 2]])
    check_in_another_process(model, tmp_path, 1e-6, tokens=tokens, bias=sample(3))
    assert model.embedding.weight.is_cpu


def test_arguments_are_inputs_and_all_else_is_constant():
    def function(pair, power, *, shift, unused):
        pair[0].mul_(2)
        return (pair[0] @ weight) ** power + shift, [pair[1].t(), None, weight]

    weight, x = sample(3, 2).to("xlite"), torch.zeros(4, 3, device="xlite")
    exported = torch.xlite.export(function, (x, x.t() + 1), 2, shift=x[0, :2], unused=x[:0])
    weight.zero_()
    a, b, shift = sample(4, 3), sample(3, 4, seed=1), sample(2, seed=2)
    first, rest = exported.call((a.numpy(), b.numpy()), shift=shift.numpy(), unused=a[:0].numpy())
    np.testing.assert_allclose(first, (2 * a @ sample(3, 2)) ** 2 + shift, rtol=1e-5)
    np.testing.assert_array_equal(rest[0], b.t())
    np.testing.assert_array_equal(rest[2], sample(3, 2))
    assert rest[1] is None


def test_what_the_function_keeps_has_its_values():
    def function(x):
        kept.append(torch.arange(3, device=x.device) + torch.tensor([5]).to(x.device))
        return x + kept[0]

    kept = []
    assert torch.xlite.export(function, torch.ones(3)).call(np.zeros(3, "f4")).tolist() == [5, 6, 7]
    assert kept[0].tolist() == [5, 6, 7]


def test_other_platforms_get_the_portable_rules():
    def function(x):
        return F.conv2d(x, x[:1]).sum() + x.flatten().sort().values + torch.linalg.det(x[0, 0])

    exported = torch.xlite.export(function, sample(8, 16, 32, 32), platforms=["cuda", "tpu"])
    assert exported.platforms == ("cuda", "tpu")
    assert "xlite" not in "".join(
        line.partition(" loc(")[0]
        for line in exported.mlir_module().splitlines()
        if "custom_call" in line
    )


def test_wide_dtypes_follow_the_users_jax():
    x = torch.tensor([2**40])
    with jax.enable_x64(True):
        assert torch.xlite.export(lambda x: x * 3, x).call(x.numpy()).item() == 3 * 2**40
    assert torch.xlite.export(lambda x: x * 3, x).in_avals[0].dtype == np.int32


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, RuntimeError, "reads a tensor's value on the host"),
        (lambda x: x * x[0].item(), RuntimeError, "reads a tensor's value on the host"),
        (lambda x: x[x > 0], RuntimeError, "reads a tensor's value on the host"),
        (lambda x: x.cpu(), RuntimeError, "reads a tensor's value on the host"),
        (F.dropout, RuntimeError, "draws random numbers"),
        (lambda x: (x, "text"), TypeError, "but got a str"),
        (lambda x: x @ x[:2], RuntimeError, "inconsistent tensor size"),
    ],
)
def test_what_cannot_be_exported_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        torch.xlite.export(function, sample(3))
    assert torch.ones(2, device="xlite").sum().item() == 2


@pytest.mark.slow
def test_a_pretrained_resnet(tmp_path):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    check_in_another_process(model, tmp_path, 1e-4, pixel_values=sample(1, 3, 224, 224))


@pytest.mark.slow
def test_a_pretrained_bert(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name, texts = "google-bert/bert-base-uncased", ["A short one.", "And one that is a bit longer."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    check_in_another_process(AutoModel.from_pretrained(name), tmp_path, 1e-4, **inputs)
