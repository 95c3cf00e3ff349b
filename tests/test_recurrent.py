"""RNN, LSTM and GRU, and their cells."""

import functools

import torch
from support import TestCase, filled, instantiate, op_by_op, sample
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing._internal.common_utils import parametrize
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from torch_xlite.graph.tape import tapes

LAYERS = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}


def weighted_sum(results):
    leaves = enumerate(pytree.tree_leaves(results))
    return sum((x * sample(*x.shape, seed=seed).to(x.device)).sum() for seed, x in leaves)


def with_gradients(results, module, *inputs):
    return results, torch.autograd.grad(weighted_sum(results), [*inputs, *module.parameters()])


class TestRecurrent(TestCase):
    @parametrize("kind", LAYERS)
    def test_packed_batch_in_both_directions(self, device, kind):
        def run(x):
            layer = filled(LAYERS[kind](3, 4, num_layers=2, bidirectional=True)).to(x.device)
            output, last = layer(pack_padded_sequence(x, [2, 5, 1], enforce_sorted=False))
            return with_gradients((pad_packed_sequence(output)[0], last), layer, x)

        self.assertMatchesCpu(run, device, sample(5, 3, 3).requires_grad_(), atol=2e-5, rtol=1e-5)

    @parametrize("kind", LAYERS)
    def test_second_derivative(self, device, kind):
        def run(x):
            layer = filled(LAYERS[kind](3, 4, bias=False, batch_first=True)).to(x)
            (slope,) = torch.autograd.grad(weighted_sum(layer(x)), x, create_graph=True)
            return with_gradients(slope, layer)

        self.assertMatchesCpu(run, device, sample(2, 3, 3, dtype=torch.float64).requires_grad_())

    @parametrize("cell", [nn.LSTMCell, nn.GRUCell], name_fn=lambda cell: cell.__name__)
    def test_cell(self, device, cell):
        def run(x):
            layer = filled(cell(3, 4)).to(x.device)
            return with_gradients(layer(x, layer(x)), layer, x)

        self.assertMatchesCpu(run, device, sample(2, 3).requires_grad_())

    @parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
    def test_records_nothing_for_each_step(self, device, mode):
        layer, counts = filled(nn.LSTM(3, 4)).to(device), []
        for steps in (2, 50):
            x = sample(steps, 2, 3)
            with getattr(torch, mode)():
                results = layer(x.to(device))
            counts.append(len(tapes[0].entries))
            self.assertEqual(results, filled(nn.LSTM(3, 4))(x))
        self.assertEqual(counts[0], counts[1])

    @parametrize("batch_first", [False, True])
    def test_packing_and_padding(self, device, batch_first):
        def run(x):
            packed = pack_padded_sequence(x, [3, 3, 2, 1], batch_first)
            padded, lengths = pad_packed_sequence(packed, batch_first, -1.5, total_length=5)
            gradients = torch.autograd.grad(weighted_sum(padded), x)
            return padded, padded.stride(), lengths.tolist(), gradients

        self.assertMatchesCpu(run, device, sample(4, 4, 2, 3).requires_grad_())

    def test_compiled_and_checkpointed(self, device):
        def run(x):
            layer = filled(nn.LSTM(3, 4)).to(x.device)
            step = lambda x: checkpoint(layer, x.sin(), use_reentrant=False)[0].cos()  # noqa: E731
            return with_gradients(step(x) if x.is_cpu else torch.compile(step)(x), layer, x)

        self.assertMatchesCpu(run, device, sample(4, 2, 3).requires_grad_())

    def test_exported(self, device):
        layer, x = filled(nn.GRU(3, 4)), sample(4, 2, 3)
        expected = layer(x)
        program = torch.export.export(layer.to(device), (x.to(device),))
        for form in (program, program.run_decompositions()):
            self.assertEqual(form.module()(x.to(device)), expected)

    def test_dropout_falls_between_layers_in_training_only(self, device):
        def run(x, train):
            return filled(nn.GRU(3, 4, num_layers=2, dropout=1.0)).to(x.device).train(train)(x)

        for train in (False, True):
            self.assertMatchesCpu(run, device, sample(4, 2, 3), train)
        layer, x = nn.GRU(3, 4, num_layers=2, dropout=0.5).to(device), sample(4, 2, 3).to(device)
        first, second = layer(x)[1], layer(x)[1]
        self.assertEqual(first[0], second[0])
        self.assertNotEqual(first[1].cpu(), second[1].cpu())

    def test_autocast(self, device):
        layer, x = filled(nn.LSTM(3, 4)), sample(4, 2, 3)
        expected = with_gradients(layer(x)[0], layer)
        with torch.autocast("xlite", torch.bfloat16):
            output = layer.to(device)(x.to(device))[0]
        self.assertEqual(output.dtype, torch.bfloat16)
        self.assertEqual(with_gradients(output.float(), layer), expected, atol=0.03, rtol=0.03)

    def test_output_may_be_changed_in_place(self, device):
        def run(x):
            layer = filled(nn.GRU(3, 4)).to(x.device)
            return with_gradients(layer(x)[0].relu_(), layer)

        self.assertMatchesCpu(run, device, sample(4, 2, 3))

    def test_function_transforms(self, device):
        def run(x):
            layer = filled(nn.GRU(3, 4)).to(x.device)
            slope = torch.func.grad(lambda x: layer(x)[0].sum())(x)
            return slope, torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))

        self.assertMatchesCpu(run, device, sample(2, 2, 3))

    def test_empty_batch(self, device):
        def run(x):
            layer = filled(nn.GRU(3, 4)).to(x.device)
            return with_gradients(layer(x), layer, x)

        self.assertMatchesCpu(run, device, sample(4, 0, 3).requires_grad_())

    def test_bad_arguments(self, device):
        layer, x = nn.GRU(3, 4).to(device), sample(4, 2, 3).to(device)
        with self.assertRaisesRegex(RuntimeError, "sequence length to be larger than 0"):
            layer(x[:0])
        with self.assertRaisesRegex(RuntimeError, "same device"):
            layer(x.cpu())
        with self.assertRaisesRegex(RuntimeError, "expected h of size .* torch.float32"):
            layer(x, x.new_zeros(1, 2, 4, dtype=torch.float64))


class TestRecurrentOpByOp(TestCase):
    strict = False

    def test_layer_and_cell(self, device):
        def run(x):
            layers = filled(nn.ModuleList([nn.LSTM(3, 4), nn.GRUCell(4, 2)])).to(x.device)
            return with_gradients(layers[1](layers[0](x)[0][-1]), layers, x)

        with op_by_op():
            self.assertMatchesCpu(run, device, sample(4, 2, 3).requires_grad_())


instantiate(TestRecurrent, globals())
instantiate(TestRecurrentOpByOp, globals())
