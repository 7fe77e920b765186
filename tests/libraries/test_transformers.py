"""transformers under the alias, against the real PyTorch."""

import pytest

from tests import interpreters
from tests.libraries import harness
from tests.libraries.harness import randint
from tests.libraries.tiny_transformers import tiny_model

large = pytest.mark.large


def compare(function, *args, **options):
    return harness.compare(function, *args, needs="transformers accelerate", **options)


def generated(kind, options):
    import torch

    head = "AutoModelForSeq2SeqLM" if kind in ("t5", "bart") else "AutoModelForCausalLM"
    model, mask = tiny_model(kind, head), (torch.arange(6) >= torch.tensor([[0], [2]])).long()
    ids = 4 + randint(90, 2, 6)
    if "prompt_lookup_num_tokens" in options:  # it takes one sequence, and needs one that repeats
        ids, mask = ids[:1, :3].repeat(1, 2), mask[:1]
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=8, output_scores=True, return_dict_in_generate=True, **options
    )
    return result.sequences, result.scores


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        *(
            pytest.param(*case, marks=large)
            for case in [
                ("gpt2", {"num_beams": 3, "no_repeat_ngram_size": 2, "num_return_sequences": 2}),
                ("gpt2", {"prompt_lookup_num_tokens": 2}),
                ("llama", {"cache_implementation": "static"}),
                ("llama", {"use_cache": False, "repetition_penalty": 1.3, "bad_words_ids": [[5], [6, 7]]}),
                # The draws differ, so the filters leave one token.
                ("qwen3", {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.01, "min_p": 0.1}),
                ("gemma3_text", {}),
                ("mixtral", {}),
                ("mamba", {}),
                ("t5", {"num_beams": 2, "decoder_start_token_id": 1}),
                ("bart", {"min_new_tokens": 4}),
            ]
        ),
    ],
)
def test_generate(kind, options):
    compare(generated, kind, options)


def saved_and_loaded(folder, dtype):
    """Each interpreter saves a model, and loads what every one so far has saved."""
    import torch
    import transformers

    model, ids = tiny_model("gpt2", "AutoModelForCausalLM").to(getattr(torch, dtype)), randint(90, 2, 6)
    model.save_pretrained(folder / torch.__version__, max_shard_size="40KB")
    for saved in folder.iterdir():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight and loaded.dtype is model.dtype
        assert torch.equal(loaded(ids).logits, model(ids).logits)
    loaded.resize_token_embeddings(104)
    return loaded.state_dict()["lm_head.weight"][:99], (folder / torch.__version__ / "config.json").read_text()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=large)])
def test_save_and_load(tmp_path, dtype):
    compare(saved_and_loaded, tmp_path, dtype)
    harness.require("transformers")
    interpreters.real.call(harness._run, saved_and_loaded, (tmp_path, dtype), None)


def loaded_with(folder, options):
    import torch
    import transformers

    model, folder = tiny_model("llama", "AutoModelForCausalLM"), folder / torch.__version__
    if options.get("use_safetensors", True):
        model.save_pretrained(folder)
    else:
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    offload = {"offload_folder": folder / "offload"} if "device_map" in options else {}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, **options, **offload)
    return loaded(randint(90, 2, 6)).logits


@large
@pytest.mark.parametrize(
    "options",
    [
        {"use_safetensors": False},
        {"dtype": "float64", "attn_implementation": "eager"},
        {"device_map": "auto"},
        {"device_map": {"model": "cpu", "lm_head": "disk"}},
    ],
)
def test_ways_to_load(tmp_path, options):
    compare(loaded_with, tmp_path, options)


def trained(folder, options, resumes=False):
    import torch
    import transformers

    dropouts = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.1 * resumes)
    model = tiny_model("bert", "AutoModelForSequenceClassification", **dropouts)
    data = [{"input_ids": ids, "labels": int(ids[0] % 2)} for ids in 4 + randint(90, 8 + 16 * resumes, 10)]
    folder /= torch.__version__
    # With 8 items, each batch holds them all, so that their order, which follows the generator, does not matter.
    arguments = transformers.TrainingArguments(folder, save_steps=4, disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    loss = trainer.train().training_loss
    if resumes:
        fresh = type(model)(model.config)
        transformers.Trainer(fresh, arguments, train_dataset=data).train(str(folder / "checkpoint-4"))
        assert all(map(torch.equal, fresh.parameters(), model.parameters()))
        return None
    return loss, trainer.evaluate()["eval_loss"], trainer.predict(data).predictions


@large
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"learning_rate": 1e-3, "weight_decay": 0.1, "warmup_steps": 1, "gradient_checkpointing": True},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1},
        {"optim": "adafactor", "dataloader_num_workers": 1, "eval_strategy": "epoch", "logging_steps": 1},
        {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1},
    ],
)
def test_trainer(tmp_path, options):
    compare(trained, tmp_path, options)


@large
def test_trainer_under_autocast(tmp_path):
    compare(trained, tmp_path, {"bf16": True, "use_cpu": True}, tolerance=2e-2)


@large
def test_a_resumed_trainer_ends_where_an_unbroken_one_does(tmp_path):
    compare(trained, tmp_path, {}, True)


def trained_on_a_stream(folder):
    import torch
    import transformers

    model, rows = tiny_model("llama", "AutoModelForCausalLM"), 4 + randint(90, 24, 6)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": ids, "labels": ids} for ids in rows)

    arguments = transformers.TrainingArguments(folder, max_steps=3, learning_rate=1e-2, disable_tqdm=True)
    return transformers.Trainer(model, arguments, train_dataset=Stream()).train().training_loss


@large
def test_trainer_on_a_stream(tmp_path):
    compare(trained_on_a_stream, tmp_path)


def answer(dtype):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    result = model.generate(**inputs, max_new_tokens=7, output_logits=True, return_dict_in_generate=True)
    return result.sequences, result.logits


@large
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_chat_model(dtype, tolerance):
    compare(answer, dtype, tolerance=tolerance)


def piped(task, name):
    import numpy as np
    import transformers
    from PIL import Image

    pipeline, rng = transformers.pipeline(task, name), np.random.default_rng(0)
    if task == "text-generation":
        return pipeline("The capital of France is", max_new_tokens=8, do_sample=False)
    if task == "automatic-speech-recognition":
        return pipeline(np.sin(np.arange(16_000) / 7).astype(np.float32), generate_kwargs={"max_new_tokens": 5})
    if task == "image-classification":
        return pipeline(Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((320, 240)))
    return pipeline(["Paris is the [MASK] of France.", "I like [MASK]."], batch_size=2)


@large
@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("text-generation", "distilbert/distilgpt2"),
        ("fill-mask", "distilbert/distilbert-base-uncased"),
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        ("automatic-speech-recognition", "openai/whisper-tiny"),
        ("image-classification", "microsoft/resnet-50"),
    ],
)
def test_pipeline(task, name):
    compare(piped, task, name)
