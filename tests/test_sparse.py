"""Sparse tensors against the CPU: OpInfo's sparse samples, embeddings and products."""

import contextlib

import pytest
import support
import torch
import torch.nn.functional as F
from support import filled, put, sample
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr]
OTHERS = [torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def moved(tree, device):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), tree)


def assert_same(actual, expected):
    for ours, theirs in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        if torch.is_tensor(theirs):
            assert (ours.device.type, ours.layout) == ("xlite", theirs.layout)
            ours, theirs = ours.detach().cpu(), theirs.detach()
            if ours.is_sparse and ours.is_coalesced():
                torch.sparse_coo_tensor(
                    ours.indices(),
                    ours.values(),
                    ours.shape,
                    is_coalesced=True,
                    check_invariants=True,
                )
            ours, theirs = ours.to_dense(), theirs.to_dense()
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def check_samples(op, layout, step):
    try:
        samples = list(op.sample_inputs_sparse(layout, "cpu", torch.float32))
    except NotImplementedError:  # An elementwise op has only dense ones.
        blocksize = (1, 1) if layout in OTHERS[1:] else None
        samples = [each for each in op.sample_inputs("cpu", torch.float32) if each.input.numel()][
            :2
        ]
        for each in samples:
            values = each.input.flatten().repeat(12)[:12].view(3, 4)
            each.input = values.triu().to_sparse(layout=layout, blocksize=blocksize)
    assert samples
    for each in samples[len(samples) // 2 % step :: step]:
        call = each.input, each.args, each.kwargs
        first, args, kwargs = moved(call, "cpu")
        try:
            expected = op(first, *args, **kwargs)
        except (RuntimeError, ValueError, AssertionError):
            continue
        first, args, kwargs = moved(call, "xlite")
        kwargs = kwargs | ({"device": "xlite"} if "device" in kwargs else {})
        actual = op(first, *args, **kwargs)
        if "rand" in op.name or "empty" in op.name:
            actual, expected = actual * 0, expected * 0
        assert_same(actual, expected)


def entries(layouts):
    return [
        pytest.param(op, layout, id=f"{op.formatted_name}-{str(layout)[-3:]}")
        for op in op_db
        for layout in layouts
        if op.supports_sparse_layout(layout) and torch.float32 in op.dtypes
    ]


@pytest.mark.parametrize(("op", "layout"), entries(LAYOUTS))
def test_samples(op, layout):
    check_samples(op, layout, step=5 if op.name in ("mul", "sum") or "masked" in op.name else 1)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "layout"), entries(LAYOUTS + OTHERS))
def test_all_samples_in_every_layout(op, layout):
    check_samples(op, layout, step=1)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "layout"), entries(LAYOUTS))
def test_samples_through_xla(op, layout):
    with torch.xlite.strict():
        check_samples(op, layout, step=25)


def matrix(device, layout, seed=0, shape=(5, 4)):
    return sample(*shape, seed=seed).relu().to(device).to_sparse(layout=layout)


def repeated(device):
    indices = torch.tensor([[3, 0, 3, 1], [1, 2, 1, 0]], device=device)
    return torch.sparse_coo_tensor(indices, sample(4).to(device), (5, 4), check_invariants=True)


def gradients(y, *inputs):
    weights = sample(*y.shape, seed=9).to(y.device)
    return y, *torch.autograd.grad((y.to_dense() * weights).sum(), inputs)


CASES = {
    "made": lambda a, b, x: (torch.zeros(2, 3, layout=a.layout, device=x.device), a.clone(), a.t()),
    "converted": lambda a, b, x: [
        a.to_dense(),
        *(a.to_sparse(layout=each) for each in LAYOUTS),
        a.double(),
    ],
    "added": lambda a, b, x: (
        a + b,
        a.add(b, alpha=-2),
        x.t().contiguous() + a,
        x.t().contiguous().add_(a, alpha=3),
    ),
    "multiplied": lambda a, b, x: (a * b, a * 2, a * x.t(), a.clone().mul_(3), a.sin(), -a),
    "masked": lambda a, b, x: x.t().sparse_mask(a),
    "summed": lambda a, b, x: (a.sum(), a.sum(0, keepdim=True), a.sum(1, keepdim=True)),
    "products": lambda a, b, x: (
        a @ x,
        x @ a,
        a @ x[:, 0],
        torch.addmm(x[0], a, x, beta=2, alpha=3),
    ),
    "sparse_product": lambda a, b, x: a @ b.to_dense().t().to_sparse(layout=a.layout),
    "product_gradients": lambda a, b, x: gradients(
        torch.sparse.mm(a.requires_grad_(), x.requires_grad_()), a, x
    ),
    "conversion_gradients": lambda a, b, x: gradients(
        x.requires_grad_().to_sparse(layout=a.layout), x
    ),
}
COO_CASES = {
    "coalesce": lambda a, b, x: (a.coalesce().indices(), a.coalesce().values()),
    "sum": lambda a, b, x: [
        r for dim in (0, 1, (0, 1)) for r in gradients(torch.sparse.sum(a.requires_grad_(), dim), a)
    ],
    "select": lambda a, b, x: (
        a[3],
        a.index_select(0, a._indices()[0]),
        a[3, 1],
        torch.cat([a, b]),
    ),
    "bmm": lambda a, b, x: torch.bmm(torch.stack([a, b]), torch.stack([x, x * 2])),
    "integers": lambda a, b, x: (a * 9).long() @ (x * 9).long(),
    "values": lambda a, b, x: gradients(
        torch.sparse_coo_tensor(a._indices(), x.requires_grad_()[:, 0], a.shape) * b, x
    ),
    "csr": lambda a, b, x: torch.sparse.sampled_addmm(b.to_sparse_csr(), x.t(), x[:, :4], beta=2),
    "reduce": lambda a, b, x: [
        r
        for how in ("sum", "mean", "amax")
        for r in gradients(torch.sparse.mm(b.to_sparse_csr(), x.requires_grad_(), how), x)
    ],
}
TIERS = pytest.mark.parametrize(
    "tier", [contextlib.nullcontext, torch.xlite.strict], ids=["first", "strict"]
)


@TIERS
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_case(name, layout, tier):
    def run(device):
        return CASES[name](
            matrix(device, layout), matrix(device, layout, 1), sample(4, 5).to(device)
        )

    with tier():
        assert_same(run("xlite"), run("cpu"))


@TIERS
@pytest.mark.parametrize("name", COO_CASES)
def test_with_repeated_entries(name, tier):
    def run(device):
        return COO_CASES[name](
            repeated(device), matrix(device, torch.sparse_coo), sample(4, 5).to(device)
        )

    with tier():
        assert_same(run("xlite"), run("cpu"))


@TIERS
@pytest.mark.parametrize(
    "optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD]
)
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings_train(layer, optimizer, tier):
    def train(device):
        model = filled(layer(20, 3, padding_idx=2, sparse=True)).to(device)
        stepper = optimizer(model.parameters(), lr=0.1)
        for rows in ([[1, 5, 1], [2, 7, 19]], [[0, 5, 5], [3, 2, 7]]):
            stepper.zero_grad()
            model(torch.tensor(rows, device=device)).square().sum().backward()
            stepper.step()
        return model.weight, model.weight.grad

    with tier():
        assert_same(train("xlite"), train("cpu"))


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD]
)
def test_a_sparse_step_makes_nothing_of_the_tables_size(optimizer):
    model = nn.Embedding(100_000, 16, sparse=True, device="xlite")
    stepper = optimizer(model.parameters(), lr=0.1)

    def step():
        model(torch.tensor([5, 99_999], device="xlite")).sum().backward()
        stepper.step()
        stepper.zero_grad()

    step()  # It makes the optimizer's state.
    assert support.peak_growth(step)[1] < 10_000


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_printing_and_saving(layout, tmp_path):
    x = matrix("xlite", layout)
    assert "xlite" in repr(x)
    torch.save(x, tmp_path / "x")
    assert_same(torch.load(tmp_path / "x"), matrix("cpu", layout))


@TIERS
def test_bad_calls_are_refused(tier):
    def outside(row):
        indices = [[0, row], [1, 2]]
        return torch.sparse_coo_tensor(
            indices, [1.0, 2], (3, 4), device="xlite", check_invariants=False
        )

    a, x = put((matrix("cpu", torch.sparse_coo), sample(4, 5)), "xlite")
    for call, error, text in [
        (lambda: a @ x.t(), RuntimeError, "shapes cannot be multiplied"),
        (lambda: x.to_sparse(1) @ x.t(), RuntimeError, "matrices expected"),
        (lambda: (outside(-1) @ x).cpu(), RuntimeError, "out of row bound"),
        (lambda: (outside(3) @ x).cpu(), RuntimeError, "out of row bound"),
        (lambda: a + x.t(), RuntimeError, r"Use add\(dense, sparse\)"),
        (lambda: x + a, RuntimeError, "expected sizes"),
        (lambda: torch.sparse.softmax(a, 1), NotImplementedError, "_sparse_softmax on sparse"),
        (lambda: F.gelu(a), NotImplementedError, "on sparse tensors"),
        (
            lambda: torch.sparse_coo_tensor(
                [[7]], [1.0], [3], device="xlite", check_invariants=True
            ),
            RuntimeError,
            "inconsistent",
        ),
        (
            lambda: torch.sparse_csr_tensor(
                [0, 2], [0], [1.0], device="xlite", check_invariants=True
            ),
            RuntimeError,
            "nnz",
        ),
    ]:
        with tier(), pytest.raises(error, match=text):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv"])
def test_pytorch_geometric_on_a_sparse_adjacency(layer, layout):
    import torch_geometric

    def run(device):
        model = support.filled(getattr(torch_geometric.nn, layer)(4, 3)).to(device)
        y = model(sample(6, 4).to(device), matrix(device, layout, shape=(6, 6)))
        return gradients(y, *model.parameters())

    assert_same(run("xlite"), run("cpu"))
