"""Basic and advanced indexing, scatters, and indices that are out of range."""

import jax
import numpy as np
import support
import torch
from support import sample
from torch.testing._internal.common_utils import parametrize

from torch_xlite.lowering.rules import embedding, indexing, scatter

BASIC = [
    1,
    (-1, 2),
    (..., -2),
    (None, 1, None),
    slice(1, None, 2),
    (slice(None), slice(-3, -1), slice(None, None, 3)),
    (slice(2, 1), 0),
    (slice(1, 99), ..., None),
    True,
    False,
]


def advanced(device):
    def index(*values, dtype=torch.int64):
        return torch.tensor(values, device=device, dtype=dtype)

    every = slice(None)
    return [
        index(2, -3),
        (every, index(3, 0, dtype=torch.int32)),
        (index(0, 2), every, index(-1, 1)),
        (every, index([0], [3]), index(1, 4, 2)),
        (1, every, index(4, 0)),
        (index(), 1),
        ([0, 2], [-1, 1]),
        (..., torch.tensor([4, 0])),
        (None, index(1), None, slice(1, 3)),
    ]


def masks(device):
    grid, rows = (sample(3, 4) > 0).to(device), torch.tensor([True, False, True], device=device)
    return [
        grid,
        rows,
        rows.cpu(),
        (slice(None), (sample(4, 5) > 0).to(device)),
        (rows, slice(None), torch.tensor([0, 3], device=device)),
        torch.zeros_like(grid),
    ]


FAMILIES = {"basic": lambda _: BASIC, "advanced": advanced, "masks": masks}

WITH_INDEX = {
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x[:2]),
    "scatter": lambda x, i: x.scatter(0, i, 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "prod"),
}


class TestIndexing(support.TestCase):
    @parametrize("family", FAMILIES)
    def test_reading(self, device, family):
        def read(x):
            return [x[key] for key in FAMILIES[family](x.device)]

        self.assertMatchesCpu(read, device, sample(3, 4, 5))

    @parametrize("family", FAMILIES)
    def test_writing(self, device, family):
        def write(x):
            results = []
            for key in FAMILIES[family](x.device):
                shape = torch.empty(3, 4, 5)[support.put(key, "cpu")].shape
                for value in (7, sample(*shape).to(x.device)):
                    results.append(x.clone())
                    results[-1][key] = value
            return results

        self.assertMatchesCpu(write, device, sample(3, 4, 5))

    def test_gradients_through_indices_and_masks(self, device):
        def gradients(x):
            y = x.clone()
            y[x > 1] = 0
            y[[0, 2], [1, 1]] = x[0, :2] * 3
            loss = y[[2, 2, 0]].square().sum() + y[y < 0].exp().sum()
            return torch.autograd.grad(loss, x)

        self.assertMatchesCpu(gradients, device, sample(3, 4).requires_grad_())

    def test_writing_through_a_mask_reads_nothing(self, device):
        def write(x, row):
            x[x > 1] = -1.0
            x[x[:, 0] > 0] = row
            x[:, row < 0] = x[:, :1].clone()
            x.index_put_((x < 0,), row[0], accumulate=True)
            self.assertEqual(torch.xlite.metrics().executions, 0)
            return x

        self.assertMatchesCpu(write, device, sample(5, 4), sample(4, seed=1))

    def test_mask_of_the_wrong_shape_raises_at_the_call(self, device):
        x, mask = torch.ones(2, 3, device=device), torch.ones(2, dtype=torch.bool, device=device)
        with self.assertRaisesRegex(IndexError, r"The shape of the mask \[2\] at index 0"):
            x[:, mask]
        with self.assertRaisesRegex(IndexError, r"The shape of the mask \[2\] at index 0"):
            x[:, mask] = 0
        with self.assertRaisesRegex(RuntimeError, "shape mismatch"):
            x[mask] = torch.ones(3, 3, device=device)

    def test_negative_indices_count_from_the_end(self, device):
        table = torch.arange(12, device=device).reshape(3, 4)
        rows, columns = torch.tensor([[-1, 0, -2], [-4, -1, 2]], device=device)
        self.assertEqual(table[rows, columns].tolist(), [8, 3, 6])
        table[rows, columns] = -1
        self.assertEqual(table.tolist(), [[0, 1, 2, -1], [4, 5, -1, 7], [-1, 9, 10, 11]])

    def test_repeated_indices(self, device):
        places = torch.tensor([2, 0, 2, 2], device=device)
        amounts = torch.tensor([1.0, 10, 100, 1000], device=device)
        source = torch.zeros(3, device=device, requires_grad=True)
        source[places].backward(amounts)
        added, put = (source.detach().index_put((places,), amounts, flag) for flag in (True, False))
        self.assertEqual([source.grad.tolist(), added.tolist()], [[10, 0, 1101]] * 2)
        self.assertEqual(put.tolist(), [10, 0, 1000])

    @parametrize("name", WITH_INDEX)
    def test_index_out_of_range_raises(self, device, name):
        function, x = WITH_INDEX[name], sample(3).to(device)
        for bad in (3, -4, 2**32 + 1):
            index = torch.tensor([0, bad])
            with self.assertRaises((IndexError, RuntimeError)) as expected:
                function(x.cpu(), index)
            with self.assertRaises(type(expected.exception)):
                function(x, index.to(device))  # The host has these, so the call itself raises.
            result = function(x, index.to(device) + 0)
            for _ in range(2):
                with self.assertRaises(type(expected.exception)):
                    result.cpu()
        self.assertMatchesCpu(function, device, x, torch.tensor([2, 0]))

    def test_gather_and_scatter_do_not_wrap(self, device):
        x, index = torch.ones(3, device=device), torch.tensor([-1], device=device)
        for function in (x.gather, x.index_select, lambda *where: x.scatter(*where, 0)):
            with self.assertRaisesRegex((IndexError, RuntimeError), "out of"):
                function(0, index)

    def test_index_that_is_a_number_on_the_host(self, device):
        x = torch.arange(5.0, device=device)
        self.assertEqual([x.index_select(0, torch.tensor(i)).item() for i in (2, 3)], [2, 3])
        with self.assertRaises(IndexError):
            x.index_select(0, torch.tensor(5)).item()

    def test_masked_scatter_needs_enough_values(self, device):
        x = torch.ones(3, device=device)
        with self.assertRaisesRegex(RuntimeError, "Number of elements of source"):
            x.masked_scatter(x > 0, x[:2]).cpu()

    def test_fill_value_in_a_tensor_must_fit(self, device):
        x = torch.ones(3, dtype=torch.int8, device=device)
        self.assertEqual(x.masked_fill(x > 0, torch.tensor(127, device=device)).tolist(), [127] * 3)
        with self.assertRaisesRegex(RuntimeError, "without overflow"):
            x.masked_fill(x > 0, torch.tensor(128, device=device)).cpu()


class TestHugeDimensions(support.TestCase):
    """int32 indices into a dimension whose size does not fit in int32."""

    SIZE = 2**31 + 8

    def test_reading(self, device):
        def read(last, index):
            x = last.expand(self.SIZE, 1)
            return x[index], x[index, index * 0], x.index_select(0, index.abs())

        index = torch.tensor([-1, 2**31 - 1], dtype=torch.int32)
        self.assertMatchesCpu(read, device, torch.tensor([7], dtype=torch.uint8), index)

    def test_every_rule_can_be_traced(self, device):
        table, rows = (jax.ShapeDtypeStruct((n, 1), np.float32) for n in (self.SIZE, 2))
        index = jax.ShapeDtypeStruct((2,), np.int32)
        for rule in [
            lambda x, i, v: indexing.index_put(x, [i], v, False),
            lambda x, i, v: indexing.index_put(x, [i], v, True),
            lambda x, i, v: scatter.index_add(x, 0, i, v),
            lambda x, i, v: scatter.index_reduce(x, 0, i, v, "mean", include_self=False),
            lambda x, i, v: scatter.index_copy(x, 0, i[:1], v[:1]),
            lambda x, i, v: scatter.scatter(x, 0, i[:, None], v),
            lambda x, i, v: embedding.embedding_backward(v, i, self.SIZE, -1, True, out=x),
        ]:
            with jax.enable_x64(True):
                self.assertEqual(jax.eval_shape(rule, table, index, rows).shape, table.shape)


class TestShapesFromData(support.TestCase):
    def test_nonzero_has_the_layout_of_the_cpu(self, device):
        x = sample(3, 4).relu()
        self.assertEqual(x.to(device).nonzero(), x.nonzero(), exact_stride=True)

    def test_nonzero_static_of_no_elements(self, device):
        self.assertMatchesCpu(lambda x: x.nonzero_static(size=1), device, torch.ones(5, 0, 5))

    def test_unique_slices_with_nan(self, device):
        def unique(*tensors):
            return [x.unique(dim=-1, return_inverse=True, return_counts=True) for x in tensors]

        table = sample(2, 40).round()
        table[0, ::7], table[1, ::5] = torch.nan, torch.nan
        vector = torch.tensor([torch.nan, 0, 0, torch.nan, torch.nan, 1])
        self.assertMatchesCpu(unique, device, vector, table)

    def test_unique(self, device):
        def unique(x, rows):
            options = {"return_inverse": True, "return_counts": True}
            return x.unique(**options)[::2], rows.unique(dim=0, **options), rows.unique(dim=1)

        x = torch.tensor([2, torch.inf, -1, 2, 0, -0.0, -torch.inf])
        self.assertMatchesCpu(unique, device, x, (sample(24, 5) > 0.5).long())

    def test_repeat_interleave_of_known_size_reads_nothing(self, device):
        x, repeats = torch.tensor([[5, 6, 7], [2, 0, 1]], device=device)
        result = x.repeat_interleave(repeats, output_size=3)
        self.assertEqual(torch.xlite.metrics().executions, 0)
        self.assertEqual(result.tolist(), [5, 5, 7])
        with self.assertRaisesRegex(RuntimeError, "allocated size does not match"):
            x.repeat_interleave(repeats, output_size=4).cpu()

    def test_negative_counts_raise(self, device):
        x = torch.tensor([2, -1], device=device)
        with self.assertRaisesRegex(RuntimeError, "repeats can not be negative"):
            torch.repeat_interleave(x)
        with self.assertRaisesRegex(RuntimeError, "non-negative"):
            x.bincount()

    def test_assert_async(self, device):
        x = torch.ones(1, device=device)
        torch._assert_async(x > 0, "not positive")
        torch.xlite.synchronize()
        with self.assertRaisesRegex(RuntimeError, "not negative"):
            torch._assert_async(x < 0, "not negative")
            torch.xlite.synchronize()

    def test_printing_a_view_shows_its_own_elements(self, device):
        x = torch.tensor([[0.0, 0.25], [3.0, -1.5]], device=device)
        self.assertEqual(repr(x[:, 1]), f"tensor([ 0.2500, -1.5000], device='{device}')")
        self.assertEqual(f"{x[0, 1]:.2f}", "0.25")


support.instantiate(TestIndexing, globals())
support.instantiate(TestHugeDimensions, globals())
support.instantiate(TestShapesFromData, globals())
