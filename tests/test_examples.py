"""The examples that no other test runs."""

import re
from pathlib import Path

import pytest
from support import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demo_reaches_its_accuracy_with_few_compiles():
    summary = run_python(EXAMPLES / "digits.py").splitlines()[-1]
    accuracy, compiles = re.match(r"([\d.]+)% .* (\d+) compiles", summary).groups()
    assert float(accuracy) >= 97
    assert int(compiles) <= 6


@pytest.mark.slow
def test_the_chat_answers():
    assert "Paris" in run_python(EXAMPLES / "chat.py", "What is the capital of France?")


@pytest.mark.slow
def test_the_lora_learns_its_facts(tmp_path):
    assert "Quillmere" in run_python(EXAMPLES / "lora.py", tmp_path).splitlines()[-1]
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_pretrained_sentiment_matches_the_cpu():
    *verdicts, difference = run_python(EXAMPLES / "sentiment.py").splitlines()
    assert [line.split()[0] for line in verdicts] == ["POSITIVE", "NEGATIVE", "POSITIVE"]
    assert float(difference.split()[-1]) <= 1e-4
