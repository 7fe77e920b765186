"""Tiny models of any type in transformers' registry, with inputs for them."""

import inspect

from tests.libraries.harness import randint, randn, same_weights

# For each value, the settings that take it, where a configuration has them.
_SIZES = {
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size projection_dim pooler_hidden_size
        word_embed_proj_dim output_hidden_size true_hidden_size intra_bottleneck_size image_size embedding_dim""",
    48: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim ffn_hidden_size d_inner dff
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp mlp_dim""",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers num_experts_per_tok num_key_value_heads moe_topk moe_k""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts rotary_dim""",
    8: "head_dim d_kv d_head patch_size kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id decoder_start_token_id",
    3: "eos_token_id",
    99: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_SETTINGS = {name: value for value, names in _SIZES.items() for name in names.split()}

# Some models cannot be that small. They need four layers, and heads of their usual width, or keep all their widths.
_DEEPER = {name: 4 if "layer" in name else value for name, value in _SETTINGS.items() if name != "head_dim"}
_SHALLOW = {
    name: value for name, value in _SETTINGS.items() if value in (1, 3, 48, 99) or "layer" in name or "expert" in name
}
SCALES = {"tiny": _SETTINGS, "deeper": _DEEPER, "shallow": _SHALLOW}


def _shrunk(config, settings):
    """The arguments that make a small configuration of the kind of this one."""
    known = vars(config)
    changes = {name: value for name, value in settings.items() if type(known.get(name)) is int}
    if "qk_rope_head_dim" in changes:
        changes["num_key_value_heads"] = 4
    if isinstance(known.get("depths"), list | tuple):
        changes["depths"] = [1] * len(known["depths"])
    if isinstance(known.get("conv_dim"), list | tuple):
        changes["conv_dim"] = [16] * len(known["conv_dim"])
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            changes[name] = type(part)(**_shrunk(part, settings))
    return changes


def tiny_config(kind, scale="tiny", **changes):
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunk(default, SCALES[scale]) | changes)


def tiny_model(kind, head="AutoModel", **changes):
    """In evaluation mode, with the weights that it gets on the real PyTorch."""
    import transformers

    return same_weights(getattr(transformers, head).from_config(tiny_config(kind, **changes))).eval()


def inputs_for(model):
    import torch

    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", getattr(config, "image_config", config))
    side = side if type(side := getattr(vision, "image_size", None)) is int else 64
    makers = {
        "input_ids": lambda: 4 + randint(90, 2, 12),
        "pixel_values": lambda: randn(2, getattr(vision, "num_channels", 3), side, side),
        "input_values": lambda: randn(2, 2000),
        "input_features": lambda: randn(2, config.num_mel_bins, 2 * config.max_source_positions),
    }
    names = [model.main_input_name]
    if "pixel_values" in takes and ("return_loss" in takes or hasattr(model, "logit_scale")):  # such as CLIP
        names = ["input_ids", "pixel_values"]
    inputs = {name: makers[name]() for name in names}
    if "input_ids" in inputs and "attention_mask" in takes:
        inputs["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = 4 + randint(90, 2, 7)
    return inputs


def output_and_gradients(model):
    """The model's first float output, and as one vector the gradient of a random sum of that."""
    import torch

    outputs = model(**inputs_for(model)).values()
    first = next(y for y in outputs if torch.is_tensor(y) and y.is_floating_point())
    (first * randn(*first.shape)).sum().backward()
    reached = [
        parameter.grad.flatten() for _, parameter in sorted(model.named_parameters()) if parameter.grad is not None
    ]
    return {"output": first, "gradients": torch.cat(reached)}
