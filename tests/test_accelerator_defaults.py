"""Parts of PyTorch that would take the accelerator even in a program for the CPU."""

import torch
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask


class TestAcceleratorDefaults(TestCase):
    def test_data_parallel_runs_where_its_module_is(self, device):
        x = sample(4, 3)
        expected = filled(nn.Linear(3, 2))(x)
        for place in ("cpu", device):
            wrapped_first = nn.DataParallel(filled(nn.Linear(3, 2))).to(place)
            moved_first = nn.DataParallel(filled(nn.Linear(3, 2)).to(place), device_ids=[0])
            for result in (wrapped_first(x.to(place)), moved_first(input=x)):
                self.assertEqual((result.device, result.cpu()), (torch.device(place), expected))

    def test_flex_attentions_masks_stay_on_the_cpu(self, device):
        causal = lambda batch, head, query, key: query >= key, 1, 1, 4, 4
        self.assertTrue(create_mask(*causal).is_cpu)
        self.assertTrue(create_block_mask(*causal).kv_indices.is_cpu)
        self.assertTrue(create_mask(*causal, device=device).is_xlite)


instantiate(TestAcceleratorDefaults, globals())
