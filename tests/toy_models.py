"""A tiny model of each causal architecture in Transformers, with one layer of each kind."""

import dataclasses
from typing import Any

import torch
import transformers
from support import sample

VOCABULARY = 40

# For each size, the names under which configurations hold it. An indexer has many heads, or else
# its rectified scores would tie at 0, and PyTorch leaves open which of those `topk` picks.
_NAMES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size
        pronunciation_vocab_size shape_vocab_size audio_vocab_size encoder_hash_byte_group_vocab
        ngram_vocab_size_base""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size attention_hidden_size lru_width out_hidden_size
        hidden_size_global backbone_hidden_size ple_embed_dim mamba_d_ssm output_channels
        adapter_in_dim adapter_out_dim adapter_input_size nemo_conv_channels ext_pw_out_channel
        depthwise_separable_out_channel max_position_embeddings n_positions n_ctx max_seq_len
        context_length max_target_positions original_max_position_embeddings image_size""",
    24: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner mlp_dim
        ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels attention_head_size v_head_dim qk_head_dim
        swa_head_dim global_head_dim index_head_dim indexer_head_dim linear_head_dim
        moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        patch_size index_n_heads indexer_n_heads""",
    8: """kv_lora_rank q_lora_rank o_lora_rank qk_rope_head_dim qk_nope_head_dim rotary_dim
        linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input laurel_rank
        pronunciation_embed_dim shape_embed_dim router_hidden_size adapter_rank hc_lowrank
        gated_norm_rank loop_gate_rank prompt_mid_dim mamba_head_dim""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts state_size mamba_d_state
        ssm_state_size mamba_dt_rank time_step_rank chunk_size mamba_chunk_size sliding_window
        sliding_window_size attention_window_size attention_chunk_size window_size index_topk
        keep_window_size local_attention prompt_length make_ngram_vocab_size_divisible_by""",
    2: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads
        linear_num_heads linear_num_key_heads linear_num_value_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk zero_expert_num o_groups hc_count hc_mult
        hc_sinkhorn_iters altup_num_inputs heads_per_ngram split_ngram_parts mamba_num_heads
        num_codebooks""",
    1: "n_group n_groups topk_group num_expert_group",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}

# Sizes that some configurations leave at None, though their models need them.
_NEEDED = [
    "head_dim",
    "num_key_value_heads",
    "n_routed_experts",
    "num_experts_per_tok",
    "indexer_n_heads",
    "indexer_head_dim",
]

_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_blocks",
    "num_decoder_layers",
    "num_encoder_layers",
    "num_global_layers",
]

_OTHERS = {"is_decoder": True, "num_kv_shared_layers": 0}

# What makes the sizes fit each other, or brings a kind of layer within the first few.
_MAMBA = {"mamba_n_heads": 4}
_LINEAR_THEN_FULL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CONV_THEN_FULL = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": None,
        "n_input_layers": 1,
        "n_output_layers": 1,
    },
    "dots3_note_text": {"per_layer_config": {}},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_moe": {"num_hidden_layers": 2, "moe_layer_end_index": 1},
    "falcon_h1": _MAMBA,
    "flint": {"mlp_only_layers": [0]},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | _LINEAR_THEN_FULL,
    "hrm_text": {"H_cycles": 1, "L_cycles": 1},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
    },
    "jamba": {"num_hidden_layers": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_compression": 2,
        "index_num_local_tokens": 1,
        "index_num_sink_tokens": 1,
        "mlp_only_layers": [0],
    },
    "lfm2": _CONV_THEN_FULL,
    "lfm2_moe": _CONV_THEN_FULL | {"num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": {
        "indexer_kv_heads": 1,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
        "ple_layer_ids": [1],
        "eos_token_id": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [2, 3],
        "axial_pos_embds_dim": [16, 16],
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "rwkv": {"num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 2,
        "layers_block_type": ["hybrid", "hybrid"],
        "attention_hidden_size": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _small(config: Any) -> Any:
    """A configuration like this one, with small sizes and one layer of each kind."""
    held = vars(config)
    places = {f.name: config.attribute_map.get(f.name, f.name) for f in dataclasses.fields(config)}
    current = {name: held[place] for name, place in places.items() if place in held}
    depth = next((current[name] for name in _DEPTHS if current.get(name)), 0)
    by_layer = {
        name: value
        for name, value in current.items()
        if isinstance(value, list | tuple) and len(value) == depth > 2
    }
    kinds = [repr(kind) for kind in zip(*by_layer.values())]
    layers = sorted({kinds.index(kind) for kind in kinds})[:3] or [0]

    values: dict[str, Any] = {}
    for name, value in current.items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = _small(value)
        elif name in by_layer:
            values[name] = [_SIZES.get(name, value[layer]) for layer in layers]
        elif type(value) is int and name in _DEPTHS:
            values[name] = len(layers)
        elif name in _SIZES and ((type(value) is int and value > 0) or name in _NEEDED):
            values[name] = _SIZES[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            values[name] = min(value, VOCABULARY - 1)
        elif name in _OTHERS:
            values[name] = _OTHERS[name]
    if current.get("first_k_dense_replace"):
        values["first_k_dense_replace"] = 1
        values |= {"num_hidden_layers": 2} if not by_layer else {}
    return type(config)(**values | _SPECIAL.get(config.model_type, {}))


def toy(architecture: str) -> torch.nn.Module:
    """A model on the CPU, with fixed weights and without dropout."""
    config = _small(transformers.AutoConfig.for_model(architecture))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if architecture.startswith("musicgen"):  # Only its decoder is a causal model.
            model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config.decoder)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():  # A gate or a bias of zeros would hide its branch.
            if parameter.is_floating_point():
                parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    return model.train(architecture == "reformer")  # It has a backward pass only in training.


def batch(architecture: str) -> dict[str, torch.Tensor]:
    """Two short texts, of which one is padded."""
    tokens = torch.tensor([[5, 9, 4, 17, 8, 11], [7, 7, 21, 3, 12, 6]])
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    if architecture.startswith("musicgen"):  # The rows are the codebooks of one piece.
        return {"input_ids": tokens, "labels": tokens.T[None]}
    text = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    return text | ({"pixel_values": sample(2, 3, 32, 32)} if architecture == "git" else {})
