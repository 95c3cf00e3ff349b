"""Pretrained Hugging Face models against the CPU. The first run downloads about 1 GB."""

import tempfile
from pathlib import Path

import pytest
import torch
from support import TestCase, instantiate, put, run_python, sample
from torch.testing._internal.common_utils import parametrize

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[101, 2023, 2003, 1037, 3231, 102], [101, 7592, 2088, 102, 0, 0]])
TEXT = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
DECODING = {"decoder_input_ids": TOKENS[:, :3]}
MODELS = {
    "bert": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", TEXT),
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", TEXT),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", TEXT | DECODING),
    "vit": (
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        {"pixel_values": sample(1, 3, 224, 224)},
    ),
    "resnet": (
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        {"pixel_values": sample(1, 3, 64, 64)},
    ),
    "whisper": (
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        {"input_features": sample(1, 80, 3000), "decoder_input_ids": TOKENS[:1, :3]},
    ),
}


def load(name):
    import transformers

    repository, loader, inputs = MODELS[name]
    return getattr(transformers, loader).from_pretrained(repository), inputs


class TestPretrained(TestCase):
    @parametrize("name", MODELS)
    @torch.no_grad()
    def test_outputs(self, device, name):
        model, inputs = load(name)
        expected = model(**inputs)[0]
        actual = model.to(device)(**put(inputs, device))[0]
        self.assertTrue(actual.is_xlite)
        # Rounding adds up over the layers, in proportion to the largest values.
        self.assertEqual(actual.cpu(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())

    def test_saving_keeps_every_weight(self, device):
        (expected, _), (model, _) = load("t5"), load("t5")
        with tempfile.TemporaryDirectory() as folder:
            model.to(device).save_pretrained(folder)
            saved = type(model).from_pretrained(folder).state_dict()
            self.assertEqual(saved, expected.state_dict(), rtol=0, atol=0)


class TestGeneration(TestCase):
    """As a user runs it: each step has new shapes, and runs in the first tier."""

    strict = False

    @parametrize("name, beams", [("gpt2", 1), ("t5", 2), ("whisper", 1)])
    def test_search(self, device, name, beams):
        model, inputs = load(name)
        inputs = {key: value[:1] for key, value in inputs.items() if key not in DECODING}
        options = {"max_new_tokens": 8, "num_beams": beams, "do_sample": False}
        expected = model.generate(**inputs, **options)
        actual = model.to(device).generate(**put(inputs, device), **options)
        self.assertEqual(actual.cpu(), expected)
        self.assertEqual(torch.xlite.metrics().fallbacks, {})


def test_the_example_with_a_pipeline():
    import transformers

    printed = run_python(Path(__file__).parents[1] / "examples" / "generate_text.py")
    on_cpu = transformers.pipeline("text-generation", MODELS["gpt2"][0], device="cpu")
    (expected,) = on_cpu("The capital of France is", max_new_tokens=12, do_sample=False)
    assert printed.startswith(expected["generated_text"])
    assert "fallbacks=Counter()" in printed and "interpreted=0" not in printed


instantiate(TestPretrained, globals())
instantiate(TestGeneration, globals())
