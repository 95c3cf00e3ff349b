"""One of two ranks that torchrun starts. A step on half of the rows each equals one on all."""

import sys

import torch
from support import filled, sample
from torch import nn
from torch.utils.data import DataLoader

ROWS = sample(4, 3)


class Model(nn.Linear):
    def forward(self, x):
        assert x.is_xlite == (torch.distributed.is_initialized() and len(x) == 2)
        return {"loss": super().forward(x).square().mean()}


def step(model, backward, optimizer, batch):
    backward(model(batch)["loss"])
    optimizer.step()


def with_accelerate(model, folder):
    import accelerate

    accelerator = accelerate.Accelerator()
    prepared = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(ROWS, 2)
    )
    for batch in prepared[2]:
        step(prepared[0], accelerator.backward, prepared[1], batch)


def with_trainer(model, folder):
    import transformers

    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **options)
    transformers.Trainer(model, arguments, train_dataset=[{"x": x} for x in ROWS]).train()


def with_lightning(model, folder):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(batch)["loss"], sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = model
    options = {"max_steps": 1, "default_root_dir": folder, "enable_progress_bar": False}
    lightning.Trainer(accelerator="xlite", devices=2, **options).fit(module, DataLoader(ROWS, 2))


expected, trained = filled(Model(3, 2)), filled(Model(3, 2))
step(expected, torch.Tensor.backward, torch.optim.SGD(expected.parameters(), 0.1), ROWS)
globals()[f"with_{sys.argv[1]}"](trained, sys.argv[2])
torch.testing.assert_close(trained.cpu().state_dict(), expected.state_dict())
print("agrees")
