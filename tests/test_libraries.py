"""Transformers, Accelerate, PEFT and Lightning, on tiny models that need no download."""

import importlib
import tempfile

import torch
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize
from torch.utils.data import DataLoader

PROMPT = [[3, 14, 15, 9], [2, 6, 5, 3]]

# The libraries take seconds to import, so only the process that runs their tests does it.


def language_model():
    import transformers

    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 16, "vocab_size": 32}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **plain, bos_token_id=0, eos_token_id=0)
    return filled(transformers.GPT2LMHeadModel(config)).eval()


def generate(model, tokens=2, **options):
    prompt = torch.tensor(PROMPT, device=model.device)
    mask = torch.ones_like(prompt)
    return model.generate(
        prompt, attention_mask=mask, max_new_tokens=tokens, pad_token_id=0, **options
    ).tolist()


class InFolder(TestCase):
    def setUp(self):
        super().setUp()
        self.folder = self.enterContext(tempfile.TemporaryDirectory())


class TestTransformers(InFolder):
    @parametrize("beams", [1, 2])
    def test_search(self, device, beams):
        actual = generate(language_model().to(device), num_beams=beams)
        self.assertEqual(actual, generate(language_model(), num_beams=beams))

    def test_sampling_follows_the_seed(self, device):
        model, texts = language_model().to(device), []
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            texts.append(generate(model, do_sample=True, top_k=20, top_p=0.99, temperature=5.0))
        self.assertEqual(texts[0], texts[1])
        self.assertNotEqual(texts[0], texts[2])

    def test_saving_and_loading_keep_every_weight(self, device):
        model = language_model().to(device)
        model.save_pretrained(self.folder)
        for options in ({}, {"device_map": device}):
            loaded = type(model).from_pretrained(self.folder, **options)
            self.assertEqual(loaded.device, torch.device(options.get("device_map", "cpu")))
            self.assertIs(loaded.lm_head.weight, loaded.transformer.wte.weight)
            self.assertEqual(
                loaded.cpu().state_dict(), language_model().state_dict(), atol=0, rtol=0
            )

    def test_a_loaded_model_switches_to_training(self, device):
        (model := language_model()).save_pretrained(self.folder)
        self.assertTrue(type(model).from_pretrained(self.folder).to(device).train().training)

    @parametrize("bf16", [False, True])
    def test_trainer(self, device, bf16):
        import accelerate
        import transformers

        def train(use_cpu):
            self.addCleanup(accelerate.state.AcceleratorState._reset_state, True)
            arguments = transformers.TrainingArguments(
                self.folder,
                max_steps=3,
                learning_rate=0.1,
                optim="sgd",
                use_cpu=use_cpu,
                bf16=bf16 and not use_cpu,
                per_device_train_batch_size=2,
                disable_tqdm=True,
            )
            data = [{"input_ids": tokens, "labels": tokens} for tokens in PROMPT]
            trainer, seen = (
                transformers.Trainer(language_model(), arguments, train_dataset=data),
                set(),
            )
            trainer.model.lm_head.register_forward_hook(lambda _, __, y: seen.add(y.dtype))
            loss = trainer.train().training_loss
            self.assertEqual(seen, {torch.bfloat16 if arguments.bf16 else torch.float32})
            self.assertEqual(trainer.model.device.type, "cpu" if use_cpu else "xlite")
            return loss, trainer.model.cpu().state_dict()

        tolerance = {"atol": 2**-5, "rtol": 0} if bf16 else {}
        self.assertEqual(train(use_cpu=False), train(use_cpu=True), **tolerance)


class Noisy(nn.Linear):
    def forward(self, x):
        return {"loss": nn.functional.dropout(super().forward(x)).square().mean()}


class TestResuming(InFolder):
    def setUp(self):
        import accelerate

        super().setUp()
        self.addCleanup(accelerate.state.AcceleratorState._reset_state, True)

    def train(self, device, checkpoint=None):
        import transformers

        options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.1, "optim": "sgd"}
        options |= {"use_cpu": device == "cpu", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(self.folder, **options)
        model, data = filled(Noisy(8, 8)), [{"x": torch.ones(8)}] * 16
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        self.assertEqual(model.weight.device, torch.device(device))
        return model.weight

    def test_a_resumed_trainer_draws_the_same(self, device):
        for place in (device, "cpu"):
            whole = self.train(place)
            self.assertEqual(
                self.train(place, f"{self.folder}/checkpoint-1"), whole, rtol=0, atol=0
            )

    def test_accelerate_restores_the_generator(self, device):
        import accelerate

        accelerator = accelerate.Accelerator()
        accelerator.prepare(nn.Linear(2, 2))
        accelerator.save_state(self.folder)
        first = torch.rand(4, device=device)
        accelerator.load_state(self.folder)
        self.assertEqual(torch.rand(4, device=device), first, rtol=0, atol=0)


class TestPeft(InFolder):
    def test_an_adapter_loads_where_its_model_is(self, device):
        import peft

        def base():
            return filled(nn.Sequential(nn.Linear(4, 4)))

        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        (adapted := peft.get_peft_model(base(), config)).save_pretrained(self.folder)
        self.assertTrue(all(x.is_cpu for x in peft.load_peft_weights(self.folder).values()))
        for place, options in (("cpu", {}), (device, {}), (device, {"torch_device": device})):
            loaded = peft.PeftModel.from_pretrained(base().to(place), self.folder, **options)
            self.assertEqual({p.device for p in loaded.parameters()}, {torch.device(place)})
            self.assertEqual(loaded(sample(2, 4).to(place)).cpu(), adapted(sample(2, 4)))
        loaded.save_pretrained(self.folder)
        merged = peft.PeftModel.from_pretrained(base().to(device), self.folder).merge_and_unload()
        self.assertEqual(merged(sample(2, 4).to(device)).cpu(), adapted(sample(2, 4)))

    def test_safetensors_opens_a_file_for_the_device(self, device):
        import safetensors.torch

        safetensors.torch.save_file({"x": sample(4, 3).to(device)}, path := f"{self.folder}/x")
        with safetensors.safe_open(path, "pt", device) as file:
            self.assertEqual(file.get_slice("x").get_shape(), [4, 3])
            found = file.get_tensor("x"), file.get_slice("x")[1:]
        self.assertEqual(
            found, (sample(4, 3).to(device), sample(4, 3)[1:].to(device)), exact_device=True
        )


def regression():
    return filled(nn.Linear(3, 1)), DataLoader(sample(6, 3), batch_size=2)


def trained_by_hand():
    model, batches = regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model.state_dict()


class TestTrainingLoops(InFolder):
    def test_accelerate(self, device):
        import accelerate

        self.addCleanup(accelerate.state.AcceleratorState._reset_state, True)
        accelerator, (model, batches) = accelerate.Accelerator(), regression()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
        for batch in batches:
            self.assertTrue(batch.is_xlite)
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
        self.assertEqual(model.cpu().state_dict(), trained_by_hand())

    @parametrize("mixed", [False, True])
    @parametrize("way", ["name", "strategy", "old_package"])
    def test_lightning(self, device, mixed, way):
        from torch_xlite.integrations.lightning import XliteStrategy

        package = "pytorch_lightning" if way == "old_package" else "lightning.pytorch"
        lightning, (model, batches), seen = importlib.import_module(package), regression(), set()
        options = {
            "accelerator": "xlite",
            "devices": 1,
            "precision": "bf16-mixed" if mixed else None,
        }
        if way == "strategy":
            plugins = [lightning.plugins.MixedPrecision("bf16-mixed", "xlite")] if mixed else None
            options = {"strategy": XliteStrategy(), "plugins": plugins}

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                output = self.model(batch)
                seen.add((output.device, output.dtype))
                self.log("loss", loss := output.square().mean())
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        module = Module()
        module.model = model
        lightning.Trainer(
            **options,
            max_epochs=1,
            default_root_dir=self.folder,
            enable_progress_bar=False,
        ).fit(module, batches)
        self.assertEqual(seen, {(torch.device(device), torch.bfloat16 if mixed else torch.float32)})
        tolerance = {"atol": 2**-7, "rtol": 0} if mixed else {}  # One step of bfloat16 near 1.
        self.assertEqual(model.cpu().state_dict(), trained_by_hand(), **tolerance)


instantiate(TestTransformers, globals())
instantiate(TestTrainingLoops, globals())
instantiate(TestResuming, globals())
instantiate(TestPeft, globals())
