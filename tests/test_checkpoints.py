"""torch.save, torch.load and safetensors."""

import copy
import io
import pickle
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from support import TestCase, filled, instantiate, run_script, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize

DTYPES = [torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.uint8, torch.bool]


def contents(device):
    """Views of one computed storage, and tensors of many kinds."""
    base = sample(3, 4).to(device) * 2
    return {
        "base": base,
        "column": base[1:, 2],
        "transposed": base.t(),
        "channels_last": sample(1, 2, 3, 2).to(device, memory_format=torch.channels_last),
        "parameter": nn.Parameter(sample(2).to(device)),
        "number": torch.tensor(7).to(device),
        "empty": torch.empty(0, 3, device=device),
        **{str(dtype): (9 * sample(5).abs()).to(dtype).to(device) for dtype in DTYPES},
    }


class TestCheckpoints(TestCase):
    def setUp(self):
        super().setUp()
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "file"

    def assertIntact(self, loaded, device):
        expected = contents("cpu")
        for name, tensor in loaded.items():
            self.assertEqual(tensor.device, torch.device(device))
            self.assertEqual(tensor.cpu(), expected[name], rtol=0, atol=0)
            self.assertEqual(tensor.stride(), expected[name].stride())
            self.assertIs(type(tensor), type(expected[name]))
        loaded["column"].fill_(-1)
        self.assertEqual(loaded["transposed"][2, 1:].tolist(), [-1, -1])
        self.assertEqual(loaded["base"][0].cpu(), expected["base"][0])

    @parametrize("mmap", [False, True])
    @parametrize("route", ["stays", "to_host", "from_host", "to_another"])
    def test_round_trip(self, device, route, mmap):
        source, location = {
            "stays": (device, None),
            "to_host": (device, "cpu"),
            "from_host": ("cpu", device),
            "to_another": (device, "xlite:1"),
        }[route]
        torch.save(contents(source), self.path)
        loaded = torch.load(self.path, location, weights_only=True, mmap=mmap)
        self.assertIntact(loaded, location or source)

    def test_legacy_format(self, device):
        torch.save(contents(device), self.path, _use_new_zipfile_serialization=False)
        self.assertIntact(torch.load(self.path), device)

    def test_deepcopy(self, device):
        self.assertIntact(copy.deepcopy(contents(device)), device)

    def test_pickle(self, device):
        loaded = pickle.loads(pickle.dumps(sample(3, 2).to(device).t() * 2))
        self.assertTrue(loaded.is_xlite)
        self.assertEqual(loaded.cpu(), sample(3, 2).t() * 2)

    def test_saving_and_loading_compile_nothing(self, device):
        torch.save(filled(nn.Linear(7, 3)).to(device).state_dict(), self.path)
        weight = torch.load(self.path)["weight"]
        self.assertEqual(weight.cpu(), filled(nn.Linear(7, 3)).weight)
        self.assertEqual(torch.xlite.metrics().executions, 0)

    def test_a_file_opens_without_the_package(self, device):
        torch.save(contents(device), self.path)
        script = f"""
            import sys
            sys.modules["torch_xlite"] = None
            import torch
            print(torch.load({str(self.path)!r}, map_location="cpu")["column"].tolist())
        """
        self.assertEqual(run_script(script).strip(), str(contents("cpu")["column"].tolist()))

    def test_training_resumes_exactly(self, device):
        def start():
            model = filled(nn.Linear(3, 2)).to(device)
            return model, torch.optim.Adam(model.parameters(), lr=0.1)

        def step(model, optimizer):
            optimizer.zero_grad()
            nn.functional.dropout(model(sample(8, 3).to(device))).square().sum().backward()
            optimizer.step()
            return model.weight.tolist()

        first, second, file = start(), start(), io.BytesIO()
        step(*first)
        torch.save([torch.xlite.get_rng_state(), *(part.state_dict() for part in first)], file)
        expected = step(*first)
        rng, *states = torch.load(io.BytesIO(file.getvalue()))
        torch.xlite.set_rng_state(rng)
        for part, state in zip(second, states):
            part.load_state_dict(state)
        self.assertEqual(step(*second), expected, rtol=0, atol=0)

    def test_safetensors_loads_onto_the_device(self, device):
        with tempfile.NamedTemporaryFile() as file:
            safetensors.torch.save_file({"x": sample(2, 3)}, file.name)
            for place in ("cpu", device, torch.device("xlite:1")):
                loaded = safetensors.torch.load_file(file.name, device=place)["x"]
                self.assertEqual((loaded.device, loaded.cpu()), (torch.device(place), sample(2, 3)))

    def test_safetensors_finds_exactly_the_shared_weights(self, device):
        def tied():
            model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))
            model[2].weight = model[0].weight
            return model

        model, loaded = filled(tied()).to(device), tied().to(device)
        safetensors.torch.save_model(model, self.path)
        self.assertEqual(len(safetensors.torch.load_file(self.path)), 5)
        safetensors.torch.load_model(loaded, self.path)
        self.assertEqual(loaded.cpu().state_dict(), filled(tied()).state_dict())


instantiate(TestCheckpoints, globals())
