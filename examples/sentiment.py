"""Runs a pretrained DistilBERT from Hugging Face on xlite, and compares it with the CPU.

Usage: python examples/sentiment.py ["A sentence." ...]
"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_xlite  # noqa: F401

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "A warm, funny film that I would gladly watch again.",
    "The plot drags, and the ending makes no sense at all.",
    "Not bad.",
]


@torch.no_grad()
def main(sentences: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    batch = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    expected = model(**batch).logits

    with torch.xlite.strict():  # Optional: it proves that no op falls back to the CPU.
        logits = model.to("xlite")(**batch.to("xlite")).logits
        confidences, labels = logits.softmax(-1).max(-1)

    for sentence, label, confidence in zip(sentences, labels.tolist(), confidences.tolist()):
        print(f"{model.config.id2label[label]:8} {confidence:6.1%}  {sentence}")
    print(f"Largest difference from the CPU's logits: {(logits.cpu() - expected).abs().max():.1e}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
