"""Libraries on top of Transformers, with their default settings."""

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_trls_sft_trainer(tmp_path):
    import accelerate
    import datasets
    import trl

    data = datasets.Dataset.from_dict({"text": ["The river runs under the old stone bridge."] * 2})
    trainer = trl.SFTTrainer(
        "distilbert/distilgpt2", trl.SFTConfig(str(tmp_path)), train_dataset=data
    )
    before = trainer.model.lm_head.weight.detach().cpu().clone()
    assert 0 < trainer.train().training_loss < 10
    weight = trainer.model.lm_head.weight
    assert trainer.args.bf16 and weight.is_xlite and not torch.equal(weight.cpu(), before)
    accelerate.state.AcceleratorState._reset_state(True)


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    def encode(device):
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        return model.encode(["A short one.", "And one that is longer."], convert_to_tensor=True)

    with torch.xlite.strict():
        torch.testing.assert_close(encode("xlite").cpu(), encode("cpu"))


def test_a_pipeline_of_diffusers():
    import diffusers

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())

    def draw(device):
        options = {"generator": torch.Generator().manual_seed(0), "output_type": "np"}
        return pipeline.to(device)(num_inference_steps=3, **options).images

    with torch.xlite.strict():
        torch.testing.assert_close(draw("xlite"), draw("cpu"), rtol=0, atol=1e-3)
