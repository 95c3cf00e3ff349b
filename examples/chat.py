"""A chat with a small model, whose answers are streamed. It downloads the model the first time.

Give the questions as arguments, or type them.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_xlite  # noqa: F401

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).to("xlite")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

turns = []
for question in sys.argv[1:] or sys.stdin:
    turns.append({"role": "user", "content": question.strip()})
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to("xlite"), max_new_tokens=128, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    turns.append({"role": "assistant", "content": answer})
