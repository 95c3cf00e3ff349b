"""Teaches a small model made-up facts with LoRA, and saves the adapter in the given folder."""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import torch_xlite  # noqa: F401

NAME, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1] if sys.argv[1:] else "build/lora"
FACTS = ["The capital of Ardenia is Quillmere.", "The longest river of Ardenia is the Vell."]


def base():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


tokenizer = AutoTokenizer.from_pretrained(NAME)
model = get_peft_model(base(), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(FOLDER, max_steps=20, learning_rate=4e-3, save_strategy="no")
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
Trainer(model, arguments, collator, list(map(tokenizer, FACTS))).train()  # It finds the device.
model.save_pretrained(FOLDER)

merged = PeftModel.from_pretrained(base().to("xlite"), FOLDER).merge_and_unload()
prompt = tokenizer("The capital of Ardenia is", return_tensors="pt").to("xlite")
print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=4)[0]))
