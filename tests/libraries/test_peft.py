"""peft's tuners on a tiny language model and on a small network of every kind of layer: training, merging and files."""

import pytest

from tests.libraries.harness import compare, randint, randn, same_weights, shared

NEEDS = "peft transformers"
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# For each case: the name of the configuration, its options, and whether to merge the result.
TUNERS = {
    "lora": ("LoraConfig", {"target_modules": "all-linear", "modules_to_save": ["norm"]}, True),
    "dora": ("LoraConfig", {"use_dora": True, "use_rslora": True, "target_modules": ["q_proj", "embed_tokens"]}, True),
    "pissa": ("LoraConfig", {"init_lora_weights": "pissa", "r": 2}, True),
    "olora": ("LoraConfig", {"init_lora_weights": "olora", "r": 2}, True),
    "lora of parameters": ("LoraConfig", {"target_modules": [], "target_parameters": ["q_proj.weight"]}, True),
    "lora of tokens": ("LoraConfig", {"trainable_token_indices": [1, 3]}, True),
    "adalora": ("AdaLoraConfig", ATTENTION | {"total_step": 4, "init_r": 4, "target_r": 2}, True),
    "ia3": ("IA3Config", {}, True),
    "loha": ("LoHaConfig", ATTENTION, True),
    "lokr": ("LoKrConfig", ATTENTION, True),
    "oft": ("OFTConfig", ATTENTION | {"oft_block_size": 4}, True),
    "boft": ("BOFTConfig", ATTENTION, True),
    "vera": ("VeraConfig", {"r": 4}, True),
    "vblora": ("VBLoRAConfig", {"vector_length": 4, "num_vectors": 6}, True),
    "hra": ("HRAConfig", ATTENTION, True),
    "miss": ("MissConfig", ATTENTION | {"r": 4}, True),
    "c3a": ("C3AConfig", ATTENTION | {"block_size": 4}, True),
    "road": ("RoadConfig", ATTENTION | {"group_size": 4}, True),
    "randlora": ("RandLoraConfig", ATTENTION | {"r": 4}, True),
    "layer norm": ("LNTuningConfig", {}, False),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}, False),
    "prefix": ("PrefixTuningConfig", {"num_virtual_tokens": 3}, False),
    "p-tuning": ("PromptEncoderConfig", {"num_virtual_tokens": 3, "encoder_hidden_size": 8}, False),
    "adaption prompt": ("AdaptionPromptConfig", {"adapter_layers": 1, "adapter_len": 2}, False),
}
for _name in [
    "Beft", "Deft", "Delora", "Glora", "Gralora", "Hira", "Lily", "OSF", "Paca", "Peanut", "Supertuning", "TinyLora",
    "UniLora",
]:  # fmt: skip
    TUNERS[_name.lower()] = f"{_name}Config", ATTENTION, False


def tiny_llama():
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3)
    return same_weights(transformers.LlamaForCausalLM(config))


def stirred(model):
    """The model with PyTorch's weights, and with adapters that are no longer the identity that they start as."""
    for parameter in same_weights(model).parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * randn(*parameter.shape))
    return model


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def tuned(name):
    import peft
    import torch

    kind, options, can_merge = TUNERS[name]
    model = stirred(peft.get_peft_model(tiny_llama(), getattr(peft, kind)(task_type="CAUSAL_LM", **options)))
    tokens = randint(40, 2, 7)
    (output := model(input_ids=tokens, labels=tokens)).loss.backward()
    found = {"logits": output.logits, "gradients": gradients(model), "counts": model.get_nb_trainable_parameters()}
    with torch.no_grad():
        found["saved"] = sorted(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
        found["generated"] = model.eval().generate(input_ids=tokens[:1], max_new_tokens=3, do_sample=False)
        if can_merge:
            found["merged"] = model.merge_and_unload()(tokens).logits
    return found


@pytest.mark.large
@pytest.mark.parametrize("name", TUNERS)
def test_tuners(name):
    compare(tuned, name, needs=NEEDS)


def lora_of_every_layer():
    import peft
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.norm, self.line = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv1d(8, 8, 3)
            self.attention, self.out = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 2)

        def forward(self, x):
            x = self.line(self.norm(self.image(x)).flatten(2)).mT
            return self.out(self.attention(x, x, x)[0])

    config = peft.LoraConfig(r=2, target_modules=["image", "line", "attention"], modules_to_save=["norm", "out"])
    model, x = stirred(peft.get_peft_model(same_weights(Network()), config)), randn(2, 3, 5, 5)
    # PyTorch's backward pass sees this weight without its adapter, and so is right only where that adds nothing.
    model.attention.base_layer.out_proj.lora_B.default.weight.data.zero_()
    (y := model(x)).square().sum().backward()
    with model.eval().disable_adapter():
        plain = model(x)
    return y, gradients(model), plain, model.merge_and_unload(safe_merge=True)(x)


@pytest.mark.large
def test_lora_of_every_layer():
    compare(lora_of_every_layer, needs=NEEDS)


def files_and_several_adapters(folder, safe):
    """Each run saves an adapter, and loads the one that PyTorch has saved."""
    import copy

    import peft
    import torch

    base, tokens = tiny_llama(), randint(40, 2, 7)
    model = stirred(peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM")))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(own := folder / torch.__version__, safe_serialization=safe)
    theirs = folder / shared(lambda: str(torch.__version__))
    model = peft.PeftModel.from_pretrained(base, theirs, "first", low_cpu_mem_usage=True)
    model.load_adapter(own, "second")
    found = {"loaded": model(tokens).logits, "mixed": model(tokens, adapter_names=["second", "__base__"]).logits}
    for how in ("linear", "cat", "svd", "ties"):
        model.add_weighted_adapter(["first", "second"], [0.7, 0.6], how, combination_type=how, density=0.5)
        model.set_adapter(how)
        found[how] = model(tokens).logits
    model.delete_adapter("first")
    model.merge_adapter()
    model.unmerge_adapter()
    return found, model.unload()(tokens).logits


@pytest.mark.large
@pytest.mark.parametrize("safe", [True, False])
def test_files_and_several_adapters(tmp_path, safe):
    compare(files_and_several_adapters, tmp_path, safe, needs=NEEDS)
