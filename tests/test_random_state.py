"""Generators, their state, and what a draw depends on."""

import copy
import pickle
import struct
import tempfile
from pathlib import Path

import numpy as np
import support
import torch
import torch.nn.functional as F
from scipy import special
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from torch_xlite.lowering.philox import normal, philox

aten = torch.ops.aten
EXAMPLE = Path(__file__).parents[1] / "examples" / "resume.py"

# Each form of each op that takes a generator, as a function of a float vector.
DRAWS = {
    "rand": lambda x, **g: torch.rand(x.shape, device=x.device, **g),
    "rand out": lambda x, **g: torch.rand(x.shape, out=x, **g),
    "randn": lambda x, **g: torch.randn(x.shape, device=x.device, **g),
    "randn_like": torch.randn_like,
    "randint": lambda x, **g: torch.randint(5, x.shape, device=x.device, **g),
    "randint out": lambda x, **g: torch.randint(2, 5, x.shape, out=x, **g),
    "randperm": lambda x, **g: torch.randperm(len(x), device=x.device, **g),
    "randperm out": lambda x, **g: torch.randperm(len(x), out=x, **g),
    "normal": lambda x, **g: torch.normal(x, x, **g),
    "normal out": lambda x, **g: torch.normal(x, 1.0, out=x.clone(), **g),
    "bernoulli": torch.bernoulli,
    "bernoulli p": lambda x, **g: torch.bernoulli(x, 0.5, **g),
    "bernoulli out": lambda x, **g: torch.bernoulli(x, out=x.clone(), **g),
    "multinomial": lambda x, **g: torch.multinomial(x[:, None], 1, **g),
    "poisson": torch.poisson,
    "binomial": lambda x, **g: torch.binomial(x, x, **g),
    "gamma": torch._standard_gamma,
    "dirichlet": torch._sample_dirichlet,
    "rrelu": lambda x, **g: torch.rrelu(x, training=True, **g),
    "geometric_": lambda x, **g: x.geometric_(0.5, **g),
    "uniform_": torch.Tensor.uniform_,
    "normal_": torch.Tensor.normal_,
    "random_": torch.Tensor.random_,
    "bernoulli_": torch.Tensor.bernoulli_,
    "exponential_": torch.Tensor.exponential_,
    "cauchy_": torch.Tensor.cauchy_,
    "log_normal_": torch.Tensor.log_normal_,
}


def state_of(seed, offset):
    return torch.tensor(list(struct.pack("<QQ", seed, offset)), dtype=torch.uint8, device="cpu")


def all_states():
    return [torch.get_rng_state(), *torch.xlite.get_rng_state_all()]


class TestGeneratorCheck(support.TestCase):
    def test_every_op_refuses_a_foreign_generator_before_any_state_moves(self, device):
        foreign = {"cpu": torch.Generator(), "xlite:1": torch.Generator("xlite:1")}
        before = [*all_states(), *(g.get_state() for g in foreign.values())]
        for name, draw in DRAWS.items():
            for n in (0, 1, 5):
                x = torch.ones(n).to(device)
                draw(x.clone(), generator=torch.Generator(device))  # A cached plan must check too.
                for found, generator in foreign.items():
                    message = f"Expected a 'xlite:0' generator device but found '{found}'"
                    with self.assertRaisesRegex(RuntimeError, message, msg=f"{name}, n={n}"):
                        draw(x, generator=generator)
        self.assertEqual([*all_states(), *(g.get_state() for g in foreign.values())], before)

    def test_cpu_tensors_refuse_an_xlite_generator(self, device):
        for name, draw in DRAWS.items():
            for n in (0, 5):
                with self.assertRaisesRegex(RuntimeError, "'cpu' device type for gen", msg=name):
                    draw(torch.ones(n), generator=torch.Generator(device))

    def test_a_generator_binds_to_the_current_device(self, device):
        generator = torch.Generator("xlite")
        for name in ("xlite", "xlite:0"):
            self.assertEqual(torch.rand(2, device=name, generator=generator).device.index, 0)
        with torch.xlite.device(1):
            self.assertEqual(torch.Generator("xlite").device, torch.device("xlite:1"))


class TestState(support.TestCase):
    def test_manual_seed_controls_the_draws(self, device):
        def draws(seed):
            torch.manual_seed(seed)
            x = torch.ones(16, device=device)
            return [DRAWS[name](x).tolist() for name in ("rand", "randn", "randint", "randperm")]

        first = draws(11)
        self.assertEqual(draws(11), first)
        for seed in (12, 11 + 2**32, 11 + 2**63):
            self.assertTrue(all(a != b for a, b in zip(first, draws(seed))))

    def test_each_device_has_its_own_generator(self, device):
        torch.manual_seed(1)
        with torch.xlite.device(1):
            torch.xlite.manual_seed(2)
            self.assertEqual(torch.xlite.initial_seed(), 2)
        cpu = torch.get_rng_state()
        torch.rand(5, device="xlite:1")
        torch.native_dropout(torch.ones(11, 3, device=device), 0.5, True)
        self.assertEqual(all_states(), [cpu, state_of(1, 36), state_of(2, 8)])

        torch.xlite.set_rng_state_all([state_of(3, 4), state_of(5, 8)])
        found = [(g.initial_seed(), g.get_offset()) for g in torch.xlite.default_generators]
        self.assertEqual(found, [(3, 4), (5, 8)])

    def test_seeding_from_the_system(self, device):
        def seeds():
            return [generator.initial_seed() for generator in torch.xlite.default_generators]

        torch.xlite.manual_seed_all(7)
        torch.xlite.seed()
        self.assertEqual([seed == 7 for seed in seeds()], [False, True])
        before = seeds()
        torch.xlite.seed_all()
        self.assertEqual(*seeds())
        self.assertNotIn(seeds()[0], before)

    def test_state_resumes_from_the_middle_of_a_stream_without_a_flush(self, device):
        early = torch.rand(8, device=device)
        state = torch.xlite.get_rng_state()
        late = torch.rand(8, device=device)
        torch.manual_seed(99)
        torch.xlite.set_rng_state(state)
        replayed = torch.rand(8, device=device)
        self.assertEqual(torch.xlite.metrics().executions, 0)
        self.assertEqual(replayed.tolist(), late.tolist())
        self.assertNotEqual(early.tolist(), late.tolist())

    def test_copies_of_a_generator_continue_alike(self, device):
        for seed in (0, 2**63, 2**64 - 1, -2):
            generator = torch.Generator(device).manual_seed(seed)
            generator.set_offset(2**63 + 4)
            self.assertEqual(generator.get_state(), state_of(seed % 2**64, 2**63 + 4))
            copies = [
                generator.clone_state(),
                copy.deepcopy(generator),
                pickle.loads(pickle.dumps(generator)),
                torch.Generator(device).set_state(generator.get_state()),
            ]
            expected = torch.rand(4, device=device, generator=generator).tolist()
            for each in copies:
                self.assertEqual(torch.rand(4, device=device, generator=each).tolist(), expected)

    def test_a_bad_state_is_refused(self, device):
        before = torch.xlite.get_rng_state()
        for state, error, message in [
            (torch.get_rng_state(), RuntimeError, "wrong size.*16 bytes"),
            (torch.zeros(2, dtype=torch.int64), TypeError, "ByteTensor"),
            (before.to(device), TypeError, "ByteTensor"),
            (before.repeat(2)[::2], RuntimeError, "contiguous"),
            (state_of(1, 3), RuntimeError, "multiple of 4"),
        ]:
            self.assertRaisesRegex(error, message, torch.xlite.set_rng_state, state)
        self.assertEqual(torch.xlite.get_rng_state(), before)

    def test_fork_rng(self, device):
        with torch.random.fork_rng(devices=[0], device_type="xlite"):
            inside = torch.rand(4, device=device)
        self.assertEqual(torch.rand(4, device=device), inside)

    @parametrize("reentrant", [False, True])
    def test_checkpoint_recomputes_the_same_mask(self, device, reentrant):
        ones = torch.ones(128, device=device, requires_grad=True)
        kept = checkpoint(lambda x: F.dropout(x, 0.5), ones, use_reentrant=reentrant)
        torch.rand(4, device=device)
        state = torch.xlite.get_rng_state()
        kept.sum().backward()
        self.assertEqual(set(kept.tolist()), {0.0, 2.0})
        self.assertEqual(ones.grad, kept)
        self.assertEqual(torch.xlite.get_rng_state(), state)

    def test_loaders_and_samplers_take_a_device_generator(self, device):
        def epochs():
            with torch.device(device):
                g = torch.Generator(device).manual_seed(5)
                loader = DataLoader(range(24), batch_size=8, shuffle=True, generator=g)
                return [
                    *([i for batch in loader for i in batch.tolist()] for _ in range(2)),
                    list(RandomSampler(range(24), replacement=True, generator=g)),
                    list(WeightedRandomSampler([0, 1, 0, 1], 24, generator=g)),
                ]

        first, second, repeated, weighted = found = epochs()
        self.assertEqual([sorted(first), sorted(second)], [list(range(24))] * 2)
        self.assertNotIn(first, (second, sorted(first)))
        self.assertLess(set(repeated), set(first))
        self.assertEqual(set(weighted), {1, 3})
        self.assertEqual(epochs(), found)

    def test_training_resumes_bit_for_bit_in_a_new_process(self, device):
        with tempfile.TemporaryDirectory() as folder:
            whole, resumed = (support.run_python(EXAMPLE, f"{folder}/run.pt") for _ in range(2))
        whole, resumed = whole.splitlines(), resumed.splitlines()
        self.assertIn("Resuming", resumed[0])
        self.assertRegex(whole[-1], "weights [0-9a-f]{16}")
        self.assertEqual(resumed[1:], whole[-4:])


class TestStream(support.TestCase):
    def test_philox_gives_the_random123_answers(self, device):
        for counter, key, answer in [
            ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
            ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
            (
                "243f6a88 85a308d3 13198a2e 03707344",
                "a4093822 299f31d0",
                "d16cfe09 94fdcceb 5001e420 24126ea1",
            ),
        ]:
            words = ([np.uint64(int(word, 16)) for word in text.split()] for text in (counter, key))
            self.assertEqual(" ".join(f"{word:08x}" for word in philox(*words)), answer)

    def test_element_i_takes_the_block_at_offset_plus_i(self, device):
        seed, offset = 0xFEDCBA98_76543210, 2**32 - 4
        position, zero = offset + np.arange(70, dtype=np.uint64), np.uint64(0)
        key = np.uint64(seed % 2**32), np.uint64(seed >> 32)
        words = philox((position % 2**32, position >> 32, zero, zero), key)
        torch.xlite.set_rng_state(state_of(seed, offset))
        drawn = torch.empty(10, 7, device=device).t().uniform_()
        self.assertEqual(
            drawn.cpu().flatten().tolist(), ((words[0] >> 8) / 2**24).tolist(), atol=0, rtol=0
        )
        self.assertEqual(torch.xlite.get_rng_state(), state_of(seed, offset + 72))

    def test_float32_normals_invert_the_distribution(self, device):
        words = np.append(0, np.geomspace(1, 2**32 - 1, 5000)).astype(np.uint32)
        expected = special.ndtri(((words >> 1) + 0.5) / 2**32) * np.where(words & 1, 1, -1)
        actual = np.float64(normal([words], np.float32))
        self.assertEqual(actual, expected, atol=1e-7, rtol=4e-6)

    def test_golden_values(self, device):
        """Users store states, so a change here breaks the runs that they resume."""

        def vector(*values):
            return torch.tensor(values, dtype=torch.float32).to(device)

        torch.manual_seed(2027)
        drawn = {
            "rand": torch.rand(3, device=device),
            "rand float64": torch.rand(3, device=device, dtype=torch.float64),
            "randn": torch.randn(3, device=device),
            "randn float64": torch.randn(3, device=device, dtype=torch.float64),
            "randint": torch.randint(10**6, (3,), device=device),
            "bernoulli": vector(*[0] * 8).bernoulli_(0.2),
            "exponential": vector(0, 0, 0).exponential_(),
            "cauchy": vector(0, 0, 0).cauchy_(),
            "gamma": torch._standard_gamma(vector(0.5, 2, 90)),
            "poisson": torch.poisson(vector(3, 50, 9000)),
            "binomial": torch.binomial(vector(9, 90, 9000), vector(0.3, 0.5, 0.9)),
            "multinomial": torch.multinomial(vector(1, 2, 3, 4, 5), 4),
            "multinomial with replacement": torch.multinomial(vector(1, 2, 3, 4, 5), 6, True),
            "randperm": torch.randperm(8, device=device),
            "long randperm": torch.randperm(5000, device=device)[::1000],
        }
        golden = {
            "rand": [0.77556, 0.672772, 0.525177],
            "rand float64": [0.072741, 0.295993, 0.806425],
            "randn": [2.147341, -0.222533, 0.42668],
            "randn float64": [0.201558, -1.36701, 1.72766],
            "randint": [50240, 807415, 600193],
            "bernoulli": [0, 0, 0, 0, 0, 0, 1, 0],
            "exponential": [0.17653, 1.394549, 1.20185],
            "cauchy": [3.686505, 10.401499, -0.460546],
            "gamma": [0.012255, 1.875755, 107.664124],
            "poisson": [4.0, 47.0, 8926.0],
            "binomial": [3.0, 39.0, 8144.0],
            "multinomial": [2, 3, 1, 0],
            "multinomial with replacement": [3, 3, 4, 4, 3, 2],
            "randperm": [7, 0, 5, 3, 6, 1, 4, 2],
            "long randperm": [3988, 4418, 1469, 2275, 677],
        }
        self.assertEqual({k: v.tolist() for k, v in drawn.items()}, golden, atol=1e-5, rtol=1e-6)

    def test_dropout_keeps_where_rand_is_below_the_chance(self, device):
        torch.manual_seed(2027)
        kept = F.dropout(torch.ones(200, device=device), 0.25)
        torch.manual_seed(2027)
        self.assertEqual(kept != 0, torch.rand(200, device=device) < 0.75)

    def test_flushes_and_reads_change_no_draw(self, device):
        def draws(after_each):
            torch.manual_seed(3)
            x = torch.full((70,), 0.5).to(device)
            names = "rand", "randn", "randint", "randperm", "bernoulli", "exponential_"
            return [after_each(DRAWS[name](x.clone())) for name in names]

        at_once = draws(lambda x: x.tolist())
        backwards = [x.tolist() for x in reversed(draws(lambda x: x))][::-1]
        self.assertEqual(backwards, at_once, atol=0, rtol=0)
        self.assertEqual(draws(lambda x: x).pop().tolist(), at_once[-1], atol=0, rtol=0)

    def test_new_seeds_offsets_and_numbers_compile_nothing(self, device):
        ones, masks = torch.ones(128).to(device), set()
        for step in range(1, 7):
            torch.manual_seed(step // 2 << 61)
            noise = torch.randint(step, 9 * step, (128,), device=device)
            noise = noise + torch.empty_like(ones).uniform_(-step, step + 1.0)
            masks.add(tuple((F.dropout(ones, step / 10) * noise != 0).tolist()))
            if step == 1:
                torch.xlite.reset_metrics()
        self.assertEqual((len(masks), torch.xlite.metrics().compiles), (6, 0))


class TestPrims(support.TestCase):
    def test_save_and_replay(self, device):
        for where in ("xlite:0", "xlite:1", "cpu"):
            for op, args, kwargs in [
                (aten.rand.default, ([5],), {"device": where}),
                (aten.rand_like.default, (torch.empty(5, device=where),), {}),
            ]:
                state, drawn = run_and_save_rng_state(op, *args, **kwargs)
                self.assertNotEqual(op(*args, **kwargs), drawn)
                before = all_states()
                self.assertEqual(run_with_rng_state(state, op, *args, **kwargs), drawn)
                self.assertEqual(all_states(), before)

    @parametrize("mode", ["real", "fake"])
    def test_save_and_replay_in_a_traced_graph(self, device, mode):
        def twice(x):
            state, first = run_and_save_rng_state(aten.rand_like.default, x)
            return first, run_with_rng_state(state, aten.rand_like.default, x)

        x = torch.empty(5, device=device)
        graph = make_fx(twice, tracing_mode=mode)(x)
        self.assertEqual(graph.code.count("= torch.ops.aten.rand_like"), 0)
        (first, replayed), (later, _) = graph(x), graph(x)
        self.assertEqual(replayed, first)
        self.assertNotEqual(later, first)

    def test_fake_tensors_draw_nothing(self, device):
        before = all_states()
        with FakeTensorMode():
            state, drawn = run_and_save_rng_state(aten.rand.default, [5], device=device)
        self.assertEqual((state.shape, drawn.shape, drawn.device.type), ((16,), (5,), "xlite"))
        self.assertEqual(all_states(), before)

    def test_philox_rand_repeats_rand(self, device):
        torch.xlite.set_rng_state(state_of(2**64 - 5, 40))
        seed, offset = torch.xlite.get_rng_state().view(torch.int64)
        expected, before = torch.rand(3, 7, device=device), all_states()
        for where in ("cpu", device):
            arguments = (3, 7), seed.to(where), offset.to(where), None
            values, used = torch.ops.rngprims.philox_rand(*arguments, torch.device(device))
            self.assertEqual((values, used.item()), (expected, 24), atol=0, rtol=0)
        self.assertEqual(all_states(), before)
        with self.assertRaisesRegex(RuntimeError, "functionalize a cpu RNG"):
            torch.ops.rngprims.philox_rand((3,), seed, offset, None, torch.device("cpu"))


for test_class in (TestGeneratorCheck, TestState, TestStream, TestPrims):
    support.instantiate(test_class, globals())
del test_class
