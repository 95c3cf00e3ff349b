"""Continues a text with a pretrained Hugging Face model, which it downloads the first time."""

import torch
from transformers import pipeline

import torch_xlite  # noqa: F401

generator = pipeline("text-generation", "distilbert/distilgpt2", device="xlite")
(result,) = generator("The capital of France is", max_new_tokens=12, do_sample=False)

print(result["generated_text"])
print(torch.xlite.metrics())
