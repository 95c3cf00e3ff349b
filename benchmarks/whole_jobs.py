"""Short jobs as users write them, with the real libraries.

Each function imports and loads what it needs, and gives the job. That takes the device's name, and
gives a number, which is the same on both devices unless the job draws on its device.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the river city old music learns quickly under a bright and quiet machine of stone".split()  # noqa: SIM905

Run = Callable[[str], float]


class Job(NamedTuple):
    prepare: Callable[[], Run]
    tolerance: float | None
    """Relative, or None if its result depends on the device's random stream."""


JOBS: dict[str, Job] = {}


def job(tolerance: float | None = 1e-3) -> Callable[[Callable[[], Run]], Job]:
    return lambda prepare: JOBS.setdefault(prepare.__name__, Job(prepare, tolerance))


def texts(count: int, longest: int) -> list[str]:
    choice = random.Random(0)
    return [" ".join(choice.choices(WORDS, k=choice.randint(4, longest))) for _ in range(count)]


def train(parameters, losses, lr: float = 1e-3) -> float:
    """One step of Adam for each loss, which is computed when it is asked for."""
    optimizer = torch.optim.AdamW(parameters, lr=lr)
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@job(None)
def chat() -> Run:
    """SmolLM2-135M in its default bfloat16: 4 turns of 64 sampled tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL)

    def run(device: str) -> float:
        model.to(device)
        tokens = torch.empty(1, 0, dtype=torch.int64, device=device)
        for question in ("What is a compiler?", "Why is that useful?", "Name one.", "Thanks!"):
            turn = [{"role": "user", "content": question}]
            new = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_tensors="pt"
            )
            tokens = torch.cat([tokens, new["input_ids"].to(device)], 1)
            options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": True}
            tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return len(tokenizer.decode(tokens[0]))

    return run


@job(1e-2)
def lora() -> Run:
    """LoRA on that model in float32: 24 steps, with lengths that vary."""
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    lines = texts(48, 48)
    batches = [tokenizer(lines[i::24], padding=True, return_tensors="pt") for i in range(24)]

    def run(device: str) -> float:
        trained = [p for p in model.to(device).parameters() if p.requires_grad]
        losses = (model(**b.to(device), labels=b["input_ids"]).loss for b in batches)
        return train(trained, losses, lr=1e-4)

    return run


@job()
def embeddings() -> Run:
    """Sentence embeddings of 600 texts of mixed length, with all-MiniLM-L6-v2."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return lambda device: float(abs(model.encode(texts(600, 60), device=device)).sum())


@job()
def diffusion() -> Run:
    """A small UNet of diffusers: 3 samples of 25 DPM-Solver steps."""
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )
    scheduler, noise = diffusers.DPMSolverMultistepScheduler(), torch.randn(3, 1, 3, 32, 32)

    @torch.no_grad()
    def run(device: str) -> float:
        unet.to(device)
        for image in noise.to(device):
            scheduler.set_timesteps(25, device=device)
            for time in scheduler.timesteps:
                image = scheduler.step(unet(image, time).sample, time, image).prev_sample
        return image.abs().mean().item()

    return run


@job(None)
def ppo() -> Run:
    """PPO of stable-baselines3 on CartPole: 6,144 steps."""
    from stable_baselines3 import PPO

    return lambda device: PPO("MlpPolicy", "CartPole-v1", device=device).learn(6144).num_timesteps


@job(5e-2)
def graphs() -> Run:
    """A GIN of PyTorch Geometric: 300 minibatches of changing size."""
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GIN, global_add_pool

    def graph(nodes: int) -> Data:
        edges = torch.randint(nodes, (2, 3 * nodes))
        return Data(torch.randn(nodes, 8), edges, y=torch.randint(2, (1,)))

    every = [graph(int(nodes)) for nodes in torch.randint(10, 30, (400,))]
    batches = [Batch.from_data_list(random.Random(i).sample(every, 32)) for i in range(300)]
    model = GIN(8, 32, 3, 2)

    def run(device: str) -> float:
        def loss(batch: Batch) -> torch.Tensor:
            logits = global_add_pool(model(batch.x, batch.edge_index), batch.batch)
            return F.cross_entropy(logits, batch.y)

        return train(model.to(device).parameters(), (loss(b.to(device)) for b in batches), 1e-4)

    return run


@job()
def recursion() -> Run:
    """A recursion of 600 steps, then 100 training steps of a loop over a GRUCell."""
    cell, series = nn.GRUCell(4, 32), torch.randn(40, 16, 4)

    def run(device: str) -> float:
        state, steps = torch.ones(16, device=device), series.to(device)
        for _ in range(600):
            state = 0.9 * state + state.roll(1).tanh()

        def loss() -> torch.Tensor:
            hidden = torch.zeros(16, 32, device=device)
            for x in steps:
                hidden = cell(x, hidden)
            return (hidden - 1).square().mean()

        return state[0].item() + train(cell.to(device).parameters(), (loss() for _ in range(100)))

    return run


@job(None)
def notebook() -> Run:
    """Expressions that each run once, then 20 rounds of k-means."""

    def run(device: str) -> float:
        x, a = torch.randn(1000, 16, device=device), torch.rand(16, 16, device=device)
        cells = [
            *(x.mean(0), x.std(), x.sort(0).values[:3], (x > 0).sum(), x[x[:, 0] > 1]),
            *(x.T @ x, torch.linalg.svdvals(x), torch.linalg.solve(a, a[0]), x.cumsum(0)[-1]),
            *(torch.fft.rfft(x[:, 0]).abs(), x.softmax(1).argmax(1).bincount(), x.histc(10)),
            *(x.topk(3).indices, torch.corrcoef(x.T), x.quantile(0.9), x.round().unique()),
            torch.einsum("ij,jk->ik", x, a).norm(),
        ]
        shown = sum(len(repr(cell)) for cell in cells)
        centres = x[torch.randperm(1000, device=device)[:8]]
        for _ in range(20):
            nearest = torch.cdist(x, centres).argmin(1)
            centres = torch.stack([x[nearest == k].mean(0) for k in range(8)])
        return shown + centres.norm().item()

    return run


@job()
def ode() -> Run:
    """A neural ODE with an adaptive solver of torchdiffeq: 30 training steps."""
    from torchdiffeq import odeint

    field, start = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2)), torch.randn(32, 2)

    def run(device: str) -> float:
        times, y = torch.linspace(0, 3, 20, device=device), start.to(device)
        paths = (odeint(lambda _, y: field(y), y, times, rtol=1e-5, atol=1e-6) for _ in range(30))
        return train(field.to(device).parameters(), (path.square().mean() for path in paths))

    return run


@job()
def images() -> Run:
    """A pretrained ResNet-50 on 40 images of different sizes."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    pictures = [torch.rand(1, 3, 160 + 8 * (i % 9), 160 + 16 * (i % 7)) for i in range(40)]

    @torch.inference_mode()
    def run(device: str) -> float:
        model.to(device)
        return sum(model(x.to(device)).logits.softmax(-1).max().item() for x in pictures)

    return run


@job(None)
def unit_tests() -> Run:
    """Tests in PyTorch's style: each layer at 30 sizes, against the CPU and with gradients."""

    def run(device: str) -> float:
        for size in range(2, 32):
            layers = nn.Linear(size, 3), nn.LayerNorm(size), nn.Conv1d(5, 2, 2), nn.LSTM(size, 4)
            for layer in layers:
                x = torch.randn(3, 5, size, device=device, requires_grad=True)
                expected = layer(x.cpu())[0]
                actual = layer.to(device)(x)[0]
                torch.testing.assert_close(actual.cpu(), expected)
                actual.sum().backward()
                assert x.grad.isfinite().all()
        return 0

    return run


@job(5e-2)
def long_training() -> Run:
    """A small GPT-2 on batches of one shape: 600 steps."""
    import transformers

    sizes = {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 512, "n_positions": 128}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, data = transformers.GPT2LMHeadModel(config), torch.randint(512, (600, 4, 128))

    def run(device: str) -> float:
        model.to(device)
        return train(model.parameters(), (model(x, labels=x).loss for x in data.to(device)))

    return run
