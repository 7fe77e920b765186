"""examples/finetune_lora.py, under the alias, on a tiny model that the test makes."""

import contextlib
import io
import re
import runpy
import sys
import unicodedata
from unittest import mock

import pytest

from tests import interpreters
from tests.libraries.harness import require

pytestmark = pytest.mark.large
TEXT = "Le café est prêt.\nLa crème aussi.\n" * 30


def save_tiny_model(folder):
    import tokenizers
    import torch
    import transformers

    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([TEXT], vocab_size=270, show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 270, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 48}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def run_example(*args):
    """What it prints, or the message with which it stops."""
    printed, errors = io.TextIOWrapper(io.BytesIO(), "ascii"), io.StringIO()
    with mock.patch.object(sys, "argv", ["example", *map(str, args)]), contextlib.redirect_stdout(printed):
        try:
            with contextlib.redirect_stderr(errors):
                runpy.run_path(str(interpreters.ROOT / "examples" / "finetune_lora.py"), run_name="__main__")
        except SystemExit as stop:
            return f"stopped: {stop.code} {errors.getvalue()}"
    printed.seek(0)
    return printed.read()


def perplexity_with_adapter(model, adapter):
    import peft
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(model)(TEXT[:34], return_tensors="pt").input_ids
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    return tuned(input_ids=tokens, labels=tokens).loss.exp().item()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    require("peft transformers")
    interpreters.aliased.call(save_tiny_model, folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def finetune(model, tmp_path):
    def run(contents, *options):
        (tmp_path / "text.txt").write_bytes(contents)
        usual = tmp_path / "text.txt", "--model", model, "--out", tmp_path / "adapter", "--steps", 2
        return interpreters.aliased.call(run_example, *usual, *options)

    return run


def test_it_learns_and_pytorch_opens_the_adapter(finetune, model, tmp_path):
    report = finetune(TEXT.encode(), "--steps", 60, "--lr", 0.02)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", report).groups())
    assert before > 100 and after < 3
    require("torch")
    ours, theirs = (
        side.call(perplexity_with_adapter, model, tmp_path / "adapter")
        for side in (interpreters.aliased, interpreters.real)
    )
    assert theirs == pytest.approx(ours, rel=1e-4) and theirs < before / 10
    assert "holds files" in finetune(TEXT.encode())


def test_files_as_people_save_them(finetune):
    want = finetune(TEXT.encode())
    assert "Held-out perplexity" in want
    assert finetune(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "--overwrite") == want
    assert finetune(unicodedata.normalize("NFD", TEXT + "\n\n").encode(), "--overwrite") == want
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        assert "--encoding" in finetune(TEXT.encode(encoding), "--overwrite")
        assert finetune(TEXT.encode(encoding), "--overwrite", "--encoding", encoding) == want


def test_bad_input_stops_with_its_cause(finetune, tmp_path):
    assert "has 0 tokens" in finetune(b"")
    assert "zero bytes" in finetune(b"PK\3\4\0\0")
    assert "unknown encoding" in finetune(TEXT.encode(), "--encoding", "ansi-ish")
    assert "must be above 0" in finetune(TEXT.encode(), "--steps", 0)
    assert "error:" in finetune(TEXT.encode(), "--model", tmp_path)
