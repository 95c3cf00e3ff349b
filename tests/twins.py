"""Random programs, run step by step on a pool of CPU tensors and on their twins on the device.

Arithmetic is done only on small whole numbers, so every byte of every storage must agree. A step
draws its ops and shapes from one generator and its offsets and numbers from another, so that it can
be repeated with only the second changed.
"""

import contextlib
import copy
import functools
import math
import random

import numpy as np
import torch

DTYPES = [torch.float32] * 4 + [torch.int64, torch.complex64] * 2
DTYPES += [torch.float64, torch.float16, torch.bfloat16, torch.int16, torch.uint8, torch.bool]
MAX_ELEMENTS = 8192


def storage_bytes(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def places(x):
    """The position in the storage of each element's first byte."""
    grids = np.indices(x.shape, sparse=True)
    first = np.full(x.shape, x.storage_offset())
    return sum((grid * stride for grid, stride in zip(grids, x.stride())), first) * x.itemsize


def bytes_covered(x):
    return (places(x).reshape(-1, 1) + np.arange(x.itemsize)).ravel()


def repeats_itself(x):
    return len(np.unique(places(x))) < x.numel()


def overlap(a, b):
    shared = a.untyped_storage() is b.untyped_storage()
    return shared and np.isin(bytes_covered(a), bytes_covered(b)).any()


def movable(x):
    """Whether a copy must keep the bits: not so for NaNs, nor for bools other than 0 and 1."""
    return not (x.view(torch.uint8) > 1 if x.dtype == torch.bool else x.isnan()).any()


def tame(x):
    """Whether arithmetic on these values is exact."""
    if not movable(x):
        return False
    values = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    values = values.double()
    return bool(((values == values.round()) & (values.abs() <= 64)).all())


def random_view(x, forms, values):
    """A function that gives a view of a tensor like `x`. It may be one that PyTorch refuses."""
    dim, other = (forms.randrange(max(x.ndim, 1)) for _ in range(2))
    size = x.shape[dim] if x.ndim else 1
    length, step = forms.randint(min(size, 1), size), forms.randint(1, 3)
    start, order = values.randint(0, size - length), forms.sample(range(x.ndim), x.ndim)
    stepped = (*[slice(None)] * dim, slice(start, start + length, step))
    dtype, shift = forms.choice(DTYPES), forms.randint(-1, 1)

    shape = [forms.randint(1, 4) for _ in range(forms.randint(0, 3))]
    strides = [forms.choice([0, 1, 1, 2, 3, 4, 6, 12]) for _ in shape]
    extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    offset = values.randint(0, max(0, x.untyped_storage().nbytes() // x.itemsize - extent))
    views = [
        *[lambda t: t.narrow(dim, start, length), lambda t: t.permute(order)] * 2,
        *[lambda t: t[stepped], lambda t: t.as_strided(shape, strides, offset)] * 2,
        *[lambda t: t.view(dtype)] * 2,
        lambda t: t.select(dim, start),
        lambda t: t.narrow(dim, start, 0),
        lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], step, *t.shape[dim:]),
        lambda t: t.unfold(dim, min(length, 3), step),
        lambda t: t.diagonal(shift, dim, other),
        lambda t: t.view(-1),
        lambda t: t.view(-1, length),
        lambda t: t._neg_view() if t.is_floating_point() else t.detach(),
    ]
    if x.is_complex():
        views += [torch.conj, torch.real, torch.imag, torch.view_as_real] * 3
    elif x.dtype == torch.float32 and x.shape[-1:] == (2,):
        views += [torch.view_as_complex] * 4
    return forms.choice(views)


@functools.cache
def first_draws(seed):
    """The start of a stream, drawn on another device so that the tape under test is not cut."""
    generator = torch.Generator("xlite:1").manual_seed(seed)
    return torch.empty(MAX_ELEMENTS, device="xlite:1").random_(0, 9, generator=generator).cpu()


class Twins:
    STEPS = (
        *["view"] * 5,
        *["update"] * 4,
        *["compute", "write_out", "write_indexed", "upload", "fill", "create", "read"] * 2,
        *["foreach", "rebind", "resize", "duplicate", "drop", "draw", "backward", "flush"],
    )

    def __init__(self, device, side=5, variant=0):
        self.device, self.side, self.variant = device, side, variant
        self.pool = []

    def step(self, name, seed):
        self.forms, self.values = random.Random(seed), random.Random(f"{seed} {self.variant}")
        getattr(self, name if self.pool else "create")()
        if len(self.pool) > 8:
            self.drop()

    def check(self):
        sharing = [{}, {}]
        for index, pair in enumerate(self.pool):
            first = [s.setdefault(x.untyped_storage()._cdata, index) for s, x in zip(sharing, pair)]
            assert first[0] == first[1], "other tensors share a storage"
            self.compare(*pair)
            if first[0] == index:
                expected, actual = (storage_bytes(x).cpu().numpy() for x in pair)
                np.testing.assert_array_equal(actual, expected)

    def compare(self, expected, actual):
        def describe(x):
            return x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()

        assert describe(actual) == describe(expected)
        if movable(expected):
            assert torch.equal(actual.cpu(), expected), (actual.cpu(), expected)

    def both(self, function, *pairs):
        """The function's two results, or None if both sides refuse the call."""
        try:
            expected = function(*(pair[0] for pair in pairs))
        except (RuntimeError, IndexError, TypeError) as error:
            with contextlib.suppress(type(error)):
                function(*(pair[1] for pair in pairs))
                raise AssertionError("only the CPU refuses this") from error
            return None
        return expected, function(*(pair[1] for pair in pairs))

    def keep(self, pair):
        if pair is not None and pair[0].numel() <= MAX_ELEMENTS:
            self.pool.append(pair)

    def pick(self, views=1):
        pair = self.forms.choice(self.pool)
        for _ in range(self.forms.randint(0, views)):
            viewed = self.both(random_view(pair[0], self.forms, self.values), pair)
            pair = viewed if viewed and viewed[0].numel() <= MAX_ELEMENTS else pair
        return pair

    def pick_target(self):
        """A tensor whose elements each have a place of their own."""
        pair = self.pick()
        return self.fresh(pair[0].shape, pair[0].dtype) if repeats_itself(pair[0]) else pair

    def pick_source(self, target, shape=None):
        """A tame tensor of the target's dtype that it does not overlap, from the pool if it can."""
        shape = target.shape if shape is None else shape
        for pair in self.forms.sample(self.pool, len(self.pool)):
            x = pair[0]
            if x.dtype == target.dtype and x.numel() >= math.prod(shape):
                found = self.both(lambda t: t.reshape(-1)[: math.prod(shape)].view(shape), pair)
                if tame(x) and not overlap(found[0], target):
                    return found
        return self.fresh(shape, target.dtype)

    def data(self, shape, dtype):
        generator = torch.Generator().manual_seed(self.values.getrandbits(32))
        parts = torch.randint(0, 2 if dtype == torch.bool else 9, (2, *shape), generator=generator)
        return (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0].clone()).to(dtype)

    def fresh(self, shape, dtype):
        host = self.data(shape, dtype)
        return host, host.to(self.device)

    def number(self):
        value = self.values.randint(2, 5)
        return torch.tensor(value) if self.forms.random() < 0.2 else value

    def create(self):
        low = 1 if self.side < 10 else self.side // 2
        shape = [self.forms.randint(low, self.side) for _ in range(self.forms.choice([1, 2, 2, 2]))]
        shape += self.forms.choice([[], [], [2]])
        pair = self.fresh(shape, self.forms.choice(DTYPES))
        if self.forms.random() < 0.2:  # Memory that was never written holds zeros.
            pair = pair[0].zero_(), torch.empty_like(pair[1])
        self.keep(pair)

    def view(self):
        self.keep(self.pick(views=3))

    def compute(self):
        x = self.pick()
        y, number = self.pick_source(x[0]), self.number()
        dim, dtype = self.forms.randrange(max(x[0].ndim, 1)), self.forms.choice(DTYPES)
        # Adding 0 hides the sign of a zero, which is not promised.
        function = self.forms.choice(
            [
                lambda a, b: a * number + b + 0,
                lambda a, b: a.sum(dim, dtype=torch.promote_types(a.dtype, torch.float32)) + 0,
                lambda a, b: a.amax(dim) + 0,
                lambda a, b: a.real.float().cumsum(dim) + 0,
                lambda a, b: a.real.float() @ b.real.float().mT + 0 if a.ndim > 1 else a == b,
                lambda a, b: torch.cat([a, b], dim),
                lambda a, b: torch.where(a == b, a, b.flip(dim)),
                lambda a, b: a.real.to(dtype, copy=True),
                lambda a, b: a.contiguous(),
                lambda a, b: torch.sort(a, dim=dim, stable=True)[1],
                lambda a, b: torch.unbind_copy(a[:2])[-1],
            ]
        )
        if tame(x[0]):
            self.keep(self.both(function, x, y))

    def update(self):
        x, number = self.pick_target(), self.number()
        y = x if self.forms.random() < 0.1 else self.pick_source(x[0])
        function = self.forms.choice(
            [
                lambda a, b: a.add_(b).add_(False),
                lambda a, b: a.add_(number),
                lambda a, b: a.mul_(number).add_(0),
                lambda a, b: a.copy_(b),
                lambda a, b: a.copy_(b.real.double()),
                lambda a, b: a.masked_fill_(b == 0, int(number)),
            ]
        )
        if tame(x[0]):
            self.both(function, x, y)

    def fill(self):
        x, number = self.pick(), self.number()
        if self.forms.random() < 0.5:
            self.both(lambda a: a.fill_(number), x)
        elif x[0].is_floating_point() or x[0].is_complex():
            self.both(lambda a: a.fill_(0.5), x)
        else:
            self.both(torch.Tensor.zero_, x)

    def write_out(self):
        out = self.pick_target()
        x, y = self.pick_source(out[0]), self.pick_source(out[0])
        if self.forms.random() < 0.2:
            out = self.fresh([0], out[0].dtype)
            self.keep(out)
        function = self.forms.choice(
            [
                lambda o, a, b: torch.add(a, b, out=o).add_(False),
                lambda o, a, b: torch.eq(a.real, b.real, out=o.real),
                lambda o, a, b: torch.where(a == 0, a, b, out=o),
            ]
        )
        if out[0].numel() or not out[0].is_complex():
            self.both(function, out, x, y)

    def write_indexed(self):
        x = self.pick_target()
        if x[0].ndim == 0 or x[0].numel() == 0 or not tame(x[0]):
            return
        count = self.forms.randint(1, len(x[0]))
        index = torch.tensor(self.values.sample(range(len(x[0])), count))
        y = self.pick_source(x[0], (count, *x[0].shape[1:]))
        function = self.forms.choice(
            [
                lambda a, b, i: a.index_put_((i,), b),
                lambda a, b, i: a.index_put_((i - len(a),), b),
                lambda a, b, i: a.index_copy_(0, i, b),
                lambda a, b, i: a.index_fill_(0, i, 1),
                lambda a, b, i: a.__setitem__(a == 1, 0),
            ]
        )
        # PyTorch refuses some writes from the same storage, whether or not they overlap.
        y = self.both(torch.clone, y)
        self.both(function, x, y, (index, index.to(self.device)))

    def foreach(self):
        x, y, number = self.pick_target(), self.pick_target(), self.values.randint(2, 5)
        if all(tame(t[0]) and t[0].dtype != torch.bool for t in (x, y)):
            if self.forms.random() < 0.5 and (x[0].dtype == y[0].dtype or not overlap(x[0], y[0])):
                self.both(lambda a, b: torch._foreach_add_([a, b], number), x, y)
            else:
                results = self.both(lambda a, b: torch._foreach_add([a, b], number), x, y)
                self.pool += zip(*results)

    def upload(self):
        x = self.pick_target()
        host = self.data(x[0].shape[self.forms.randint(0, 1) :], x[0].dtype)
        self.both(lambda a: a.copy_(host), x)
        host.zero_()

    def rebind(self):
        x, y = self.forms.choice(self.pool), self.pick()
        if any(t.is_conj() or t.is_neg() for t in (x[0], y[0])):
            return
        if self.forms.random() < 0.5:
            self.both(lambda a, b: setattr(a, "data", b), x, y)
        elif x[0].dtype == y[0].dtype:
            self.both(torch.Tensor.set_, x, y)

    def resize(self):
        x, shape = self.forms.choice(self.pool), [self.forms.randint(1, self.side) for _ in "ab"]
        before = x[0].untyped_storage().nbytes()
        self.both(lambda a: a.resize_(shape), x)
        storage_bytes(x[0])[before:] = 0

    def duplicate(self):
        x = self.pick()
        if self.forms.random() < 0.5:
            self.keep(self.both(copy.deepcopy, x))
        elif movable(x[0]):
            self.keep(self.both(torch.clone, x))

    def drop(self):
        del self.pool[self.forms.randrange(len(self.pool))]

    def draw(self):
        x, seed = self.pick_target(), self.values.randrange(3)
        if x[0].dtype == torch.float32:
            x[0].copy_(first_draws(seed)[: x[0].numel()].view(x[0].shape))
            x[1].random_(0, 9, generator=torch.Generator(self.device).manual_seed(seed))

    def backward(self):
        x, number = self.pick(), self.number()
        if x[0].dtype not in (torch.float32, torch.float64) or not tame(x[0]):
            return
        like = x[0].clone()
        written, read = (random_view(like, self.forms, self.values) for _ in range(2))
        try:
            if any(repeats_itself(v(like)) or v(like).dtype != like.dtype for v in (written, read)):
                return
        except (RuntimeError, IndexError):
            return

        def gradient(a):
            leaf = a.clone().requires_grad_()
            y = leaf * leaf
            written(y).mul_(number)
            (read(y).sum() + leaf.sum()).backward()
            return leaf.grad + 0

        self.keep(self.both(gradient, x))

    def read(self):
        expected, actual = self.pick()
        if self.forms.random() < 0.5 or not (expected.numel() and movable(expected)):
            self.compare(expected, actual)
        else:
            index = tuple(self.values.randrange(size) for size in expected.shape)
            assert actual[index].item() == expected[index].item()

    def flush(self):
        torch.xlite.synchronize()


def random_steps(seed, count=20):
    chooser = random.Random(seed)
    return [(chooser.choice(Twins.STEPS), chooser.getrandbits(32)) for _ in range(count)]


def run(steps, device, **options):
    twins = Twins(device, **options)
    for step in steps:
        twins.step(*step)
    twins.check()
