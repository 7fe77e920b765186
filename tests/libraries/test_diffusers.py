"""diffusers: tiny networks, the schedulers, and pipelines."""

import pytest

from tests.libraries.harness import compare, randint, randn, same_weights

pytestmark = pytest.mark.large
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
TEXT_UNET = BLOCKS | {"cross_attention_dim": 8, "attention_head_dim": 4}
TEXT_UNET |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
CONFIGS = {
    "UNet2DModel": BLOCKS
    | {"sample_size": 8, "down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
    | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    "UNet2DConditionModel": TEXT_UNET | {"sample_size": 8, "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
    "UNet3DConditionModel": TEXT_UNET
    | {
        "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
        "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
    },
    "UNet1DModel": {"block_out_channels": (32, 32, 64), "extra_in_channels": 64, "sample_size": 64},
    "ControlNetModel": TEXT_UNET | {"conditioning_embedding_out_channels": (4, 8)},
    "AutoencoderKL": BLOCKS
    | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
    "VQModel": BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
    "AutoencoderKLWan": {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "DiTTransformer2DModel": HEADS | {"sample_size": 8, "num_embeds_ada_norm": 10},
    "PixArtTransformer2DModel": HEADS | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 8},
    "SD3Transformer2DModel": HEADS
    | {"sample_size": 8, "in_channels": 4, "joint_attention_dim": 8, "caption_projection_dim": 16}
    | {"pooled_projection_dim": 8, "qk_norm": "rms_norm"},
    "FluxTransformer2DModel": HEADS
    | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    | {"axes_dims_rope": (2, 2, 4)},
    "WanTransformer3DModel": HEADS
    | {"attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 16, "ffn_dim": 16},
}


def built(name):
    """A network in which no branch is hidden by weights that start at zero."""
    import diffusers
    import torch

    model = getattr(diffusers, name)(**CONFIGS[name])
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return same_weights(model).eval()


def inputs_for(name):
    import torch

    latents, video, times = randn(2, 4, 8, 8), randn(2, 4, 2, 8, 8), torch.tensor([3, 70])
    text, pooled = randn(2, 5, 8), randn(2, 8)
    places = randint(4, 16, 3).float(), torch.zeros(5, 3)
    return {
        "UNet2DModel": (latents[:, :3], times),
        "UNet2DConditionModel": (latents, times, text),
        "UNet3DConditionModel": (video, times, text),
        "UNet1DModel": (randn(2, 2, 64), times / 100),
        "ControlNetModel": (latents, times, text, randn(2, 3, 16, 16)),
        "AutoencoderKL": (latents[:, :3],),
        "VQModel": (latents[:, :3],),
        "AutoencoderKLWan": (randn(1, 3, 5, 16, 16),),
        "DiTTransformer2DModel": (latents, times, torch.tensor([1, 2])),
        "PixArtTransformer2DModel": (latents, text, times, {"resolution": None, "aspect_ratio": None}),
        "SD3Transformer2DModel": (latents, text, pooled, times),
        "FluxTransformer2DModel": (randn(2, 16, 4), text, pooled, times / 1000, *places),
        "WanTransformer3DModel": (video, times, text),
    }[name]


def forward_and_backward(name):
    import torch

    model = built(name)
    if model._supports_gradient_checkpointing and "Wan" not in name:
        model.enable_gradient_checkpointing()
    output = model(*inputs_for(name))[-1 if name == "ControlNetModel" else 0]
    (output * randn(*output.shape)).sum().backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", CONFIGS)
def test_networks(name):
    compare(forward_and_backward, name, needs="diffusers")


SCHEDULERS = """DDIM DDPM PNDM EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete DEISMultistep
    DPMSolverMultistep DPMSolverSinglestep UniPCMultistep LCM TCD SASolver EDMEuler EDMDPMSolverMultistep IPNDM
    FlowMatchEulerDiscrete DDIMInverse"""


def sampled():
    import inspect
    import sys
    from unittest import mock

    import diffusers

    results = {}
    for name in SCHEDULERS.split():
        kind, x = getattr(diffusers, f"{name}Scheduler"), randn(2, 3, 4, 4)
        has_karras = "use_karras_sigmas" in inspect.signature(kind.__init__).parameters
        scheduler = kind(use_karras_sigmas=True) if has_karras and "Multi" in name else kind()
        scheduler.set_timesteps(6)
        # The libraries draw other numbers, so both are given the same noise.
        with mock.patch.object(sys.modules[kind.__module__], "randn_tensor", lambda s, **_: randn(*s), create=True):
            for time in scheduler.timesteps:
                scaled = scheduler.scale_model_input(x, time) if hasattr(scheduler, "scale_model_input") else x
                x = scheduler.step(0.1 * scaled.tanh(), time, x).prev_sample
        results[name] = x, scheduler.timesteps
    return results


def test_schedulers():
    compare(sampled, needs="diffusers")


def generated(folder):
    import torch
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    parts = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    networks = {"unet": built("UNet2DConditionModel"), "vae": built("AutoencoderKL")}
    pipeline = StableDiffusionPipeline(**networks, **parts, scheduler=scheduler, requires_safety_checker=False)
    given = {"prompt_embeds": randn(1, 5, 8), "negative_prompt_embeds": randn(1, 5, 8), "latents": randn(1, 4, 8, 8)}
    images = [pipeline(**given, num_inference_steps=3, output_type="np").images]
    for name, options in {
        "one": {},
        "pickled": {"safe_serialization": False},
        "shards": {"max_shard_size": "50KB"},
    }.items():
        pipeline.save_pretrained(folder / name, **options)
        again = StableDiffusionPipeline.from_pretrained(folder / name, **parts).to("cpu")
        again.enable_attention_slicing()
        images.append(again(**given, num_inference_steps=3, output_type="np").images)
    narrow = StableDiffusionPipeline.from_pretrained(folder / "one", **parts, dtype=torch.bfloat16)
    given = {key: x.bfloat16() for key, x in given.items() if key != "latents"}
    (picture,) = narrow(**given, num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images
    return images, picture.size, str(narrow.unet.dtype)


def test_a_pipeline_generates_saves_and_loads(tmp_path):
    compare(generated, tmp_path, needs="diffusers transformers accelerate")


def trained():
    import torch
    from diffusers import DDPMScheduler
    from diffusers.optimization import get_cosine_schedule_with_warmup
    from diffusers.training_utils import EMAModel, compute_snr

    model, noising, losses = built("UNet2DModel").train(), DDPMScheduler(beta_schedule="squaredcos_cap_v2"), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, 4)
    averages = [EMAModel(model.parameters(), foreach=foreach) for foreach in (False, True)]
    for _ in range(4):
        images, noise, times = randn(2, 3, 8, 8), randn(2, 3, 8, 8), randint(1000, 2)
        errors = (model(noising.add_noise(images, noise, times), times).sample - noise).square().mean((1, 2, 3))
        (loss := (errors * compute_snr(noising, times).clamp(max=5)).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for part in (optimizer, schedule):
            part.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        for average in averages:
            average.step(model.parameters())
    return losses, [torch.cat([p.flatten() for p in average.shadow_params]) for average in averages]


def test_training():
    compare(trained, needs="diffusers")
