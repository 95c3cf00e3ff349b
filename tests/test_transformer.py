"""The paths that the transformer modules take in inference."""

import torch
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize

PADDING = torch.tensor([[False, False, True], [False, False, False], [True, True, True]])


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **options)


class TestTransformer(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.no_grad())

    @parametrize("weights", ["none", "averaged", "each"])
    def test_attention(self, device, weights):
        def run(x, padding):
            layer = filled(nn.MultiheadAttention(4, 2, batch_first=True)).to(x.device).eval()
            return layer(x, x, x, padding, weights != "none", None, weights == "averaged")

        self.assertMatchesCpu(run, device, sample(3, 3, 4), PADDING)

    @parametrize("norm_first,activation", [(False, "relu"), (True, "gelu")])
    def test_encoder_layer(self, device, norm_first, activation):
        def run(x, causal, padding):
            layer = filled(encoder_layer(norm_first=norm_first, activation=activation))
            return layer.to(x.device).eval()(x, causal, padding), layer(x)

        causal = torch.ones(3, 3, dtype=torch.bool).triu(1)
        self.assertMatchesCpu(run, device, sample(3, 3, 4), causal, PADDING)

    def test_encoder_layer_under_autocast(self, device):
        layer, x = filled(encoder_layer()).eval(), sample(2, 3, 4).bfloat16()
        expected = layer(x.float())
        with torch.autocast("xlite", torch.bfloat16):
            actual = layer.to(device)(x.to(device))
        self.assertEqual(actual, expected, atol=0.03, rtol=0.03)

    @parametrize("case", ["plain", "final_norm", "unchecked", "holes", "hooked"])
    def test_encoder_on_a_padded_batch(self, device, case):
        def run(x, padding):
            norm = nn.LayerNorm(4) if case == "final_norm" else None
            encoder = nn.TransformerEncoder(
                encoder_layer(), 2, norm, mask_check=case != "unchecked"
            )
            if case == "hooked":  # That layer then calls its modules one by one.
                encoder.layers[1].linear1.register_forward_hook(lambda *_: None)
            y = filled(encoder).to(x.device).eval()(x, src_key_padding_mask=padding)
            self.assertIs(type(y), torch.Tensor)
            return y

        padding = PADDING[:2].flip(1) if case in ("holes", "unchecked") else PADDING
        self.assertMatchesCpu(run, device, sample(len(padding), 3, 4), padding)


instantiate(TestTransformer, globals())
