"""The first tier draws what a program draws, at any size, and compiles nothing for a new one."""

import torch
import torch.nn.functional as F
from support import TestCase, instantiate, op_by_op, put, replayed, sample
from torch.testing._internal.common_utils import parametrize

from torch_xlite.backends.cpu.draws import CHUNK, SMALL_CHUNK

DRAWS = {
    "uniform": lambda x: x.double().t().uniform_(-2, 3),
    "normal": lambda x: (x.bfloat16().normal_(1, 2), torch.randn_like(x, dtype=torch.complex64)),
    "normal_of_means": lambda x: torch.normal(x, 0.5),
    "others": lambda x: [x.clone().exponential_(2), x.clone().cauchy_(), x.geometric_(0.2)],
    "integers": lambda x: (torch.randint_like(x, -5, 9, dtype=torch.int16), x.long().random_()),
    "bernoulli": lambda x: (
        x.sigmoid().bernoulli(),
        x.clone().bernoulli_(x[0].sigmoid()),
        x.bernoulli_(0.3),
    ),
    "dropout": lambda x: F.dropout(x.t(), 0.3),
    "multinomial": lambda x: [x.t().abs().multinomial(*how) for how in [(1,), (3,), (5, True)]],
    "randperm": lambda x: torch.randperm(len(x), device=x.device),
    "gamma": lambda x: (torch._standard_gamma(x.abs()), torch._sample_dirichlet(x.abs() + 1)),
    "counts": lambda x: (torch.poisson(x.abs().t() * 9), torch.binomial(x.abs() * 40, x.sigmoid())),
    "rrelu": lambda x: [F.rrelu(x, training=True), F.rrelu(x), F.rrelu_(x, training=True)],
    "out": lambda x: (
        torch.randperm(len(x), out=x.new_empty(0, dtype=torch.int64)),
        torch.normal(x, 2.0, out=torch.empty_like(x)),
        torch.bernoulli(x.sigmoid(), out=x.new_empty(0)),
        torch.multinomial(x.abs() + 1, 1, out=x.new_empty(len(x), 1, dtype=torch.int64)),
    ),
}


class TestRandomTiers(TestCase):
    strict = False

    @parametrize("name", DRAWS)
    @parametrize("rows", [SMALL_CHUNK // 2 - 3, CHUNK // 2 + 1])
    def test_the_tiers_draw_the_same(self, device, name, rows):
        def draw(tier):
            generator = torch.xlite.default_generators[torch.device(device).index]
            with tier():
                x = (sample(rows, 2) * 8).round().div(8).to(device)
                generator.manual_seed(2**63 + 7).set_offset(2**64 - 100)
                drawn = put(DRAWS[name](x), "cpu")
                return drawn, generator.get_offset()

        compiled = draw(torch.xlite.strict)
        for tier in (op_by_op, replayed):
            self.assertEqual(draw(tier), compiled, rtol=0, atol=0)

    def test_new_sizes_compile_nothing(self, device):
        def draw(sizes):
            for rows in sizes:
                for function in DRAWS.values():
                    function(torch.ones(rows, 2, device=device))

        with op_by_op():
            draw([5, 200, SMALL_CHUNK + 1])
            torch.xlite.reset_metrics()
            draw([*range(6, 20), SMALL_CHUNK + 9])
        self.assertEqual(torch.xlite.metrics().compiles, 0)

    def test_a_refused_draw_leaves_the_generator_alone(self, device):
        self.enterContext(op_by_op())
        x, before = torch.ones(3, device=device), torch.xlite.get_rng_state()
        for call in (lambda: x.normal_(0, -1), lambda: x.expand(2, 3).uniform_()):
            self.assertRaises(RuntimeError, call)
        self.assertEqual(torch.xlite.get_rng_state(), before)
        with self.assertRaisesRegex(RuntimeError, "probability tensor contains"):
            x.neg().multinomial(1)


instantiate(TestRandomTiers, globals())
