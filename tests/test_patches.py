"""Each of these fails once a library no longer needs its patch, which should then be deleted."""

import os
import sys
import types
from unittest import mock

import pytest
import torch
from support import peak_growth

from torch_xlite.integrations.imports import after_import

XLITE = torch.device("xlite", 0)


def test_safetensors_refuses_the_device(tmp_path):
    import safetensors.torch

    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "x")
    with pytest.raises(safetensors.SafetensorError, match="invalid"):
        safetensors.safe_open.__wrapped__(tmp_path / "x", "pt", "xlite")


def test_accelerate_forms_no_group():
    from accelerate import PartialState

    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        assert PartialState._prepare_backend.__wrapped__(None) == (None, "NO")


def test_trainer_chooses_the_cpu_and_refuses_bfloat16(tmp_path):
    import accelerate
    import transformers

    (original,) = vars(transformers.TrainingArguments)["_setup_devices"].func.args
    assert original(transformers.TrainingArguments(tmp_path)).type == "cpu"
    assert not transformers.utils.is_torch_bf16_gpu_available()
    accelerate.state.AcceleratorState._reset_state(True)


def test_lightning_would_choose_the_cpu_and_cuda():
    import lightning

    connector = lightning.Trainer(
        accelerator="xlite", devices=1, precision="bf16-mixed", logger=False
    )._accelerator_connector
    assert connector._choose_strategy.__wrapped__(connector).root_device.type == "cpu"
    assert connector._check_and_init_precision.__wrapped__(connector).device == "cuda"
    ids = lightning.pytorch.strategies.DDPStrategy.determine_ddp_device_ids.__wrapped__
    assert ids(types.SimpleNamespace(root_device=XLITE)) == [0]


def test_flex_attention_has_a_list_of_devices():
    from torch.nn.attention import flex_attention

    with pytest.raises(ValueError, match="only supported on"):
        flex_attention._validate_device(*[torch.empty(1, device="meta")] * 3)


def test_jagged_attention_wants_strided_nested_tensors():
    from torch.nested._internal import ops

    parts = [torch.ones(length, 1, 8, device=XLITE) for length in (2, 3)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with pytest.raises(NotImplementedError, match="strided nested"):
        ops.jagged_scaled_dot_product_attention.__wrapped__(x, x, x)


def test_torchao_copies_its_weights():
    import torchao.quantization

    weight = torch.ones(512, 512, dtype=torch.int8, device=XLITE)
    original = torchao.kernel.intmm.safe_int_mm.__wrapped__
    _, growth = peak_growth(lambda: original(weight[:1], weight))
    assert growth >= 4 * 512 * 512


def test_a_version_that_a_patch_does_not_fit_is_still_imported():
    with (
        mock.patch.dict(sys.modules, library=types.ModuleType("library")),
        pytest.warns(match="library may not work"),
    ):
        after_import("library", lambda: sys.modules["library"].missing)
