"""`SummaryWriter`, whose files TensorBoard must read as it reads PyTorch's."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.libraries.harness import compare, randint, randn, require


def logs():
    import torch
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray
    from torch.utils.tensorboard import SummaryWriter

    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for step in range(3):
                writer.add_scalar("loss", randn(1).requires_grad_().sum(), step)
            writer.add_scalars("a/b", {"train": 0.5}, 7)
            writer.add_histogram("usual", randn(50), 1)
            writer.add_histogram("few", randn(50), 1, bins=20, max_bins=6)
            writer.add_image("one", randn(3, 4, 5))
            writer.add_image("grey", randint(256, 4, 5).to(torch.uint8), dataformats="HW")
            writer.add_images("many", randn(10, 1, 4, 5).sigmoid())
            writer.add_audio("sound", randn(1, 40).tanh(), sample_rate=8000)
            writer.add_text("note", "**é**", 2)
            writer.add_pr_curve("pr", randint(2, 30), randn(30).sigmoid(), num_thresholds=11)
            writer.add_hparams({"lr": 0.1, "name": "x"}, {"score": 0.25}, run_name="settings")
            writer.add_embedding(randn(5, 3), [*"abcde"], randn(5, 3, 2, 2).sigmoid(), 4)
        read, settings, train = (EventAccumulator(f"{folder}/{x}").Reload() for x in ("", "settings", "a_b_train"))
        pictures = [read.Images(tag)[0].encoded_image_string for tag in ("one", "grey", "many")]
        points = Path(folder, "00004", "default")
        from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

        start = parse_session_start_info_plugin_data(settings.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
        return {
            "scalars": [
                (x.step, x.value) for x in read.Scalars("loss") + train.Scalars("a/b") + settings.Scalars("score")
            ],
            "histograms": [vars(read.Histograms(tag)[0].histogram_value) for tag in ("usual", "few")],
            "pictures": [
                np.array(Image.open(io.BytesIO(x))) for x in [*pictures, (points / "sprite.png").read_bytes()]
            ],
            "sound": read.Audio("sound")[0].encoded_audio_string,
            "text": list(read.Tensors("note/text_summary")[0].tensor_proto.string_val),
            "curve": make_ndarray(read.Tensors("pr")[0].tensor_proto),
            "settings": {name: str(value) for name, value in start.hparams.items()},
            "points": [np.loadtxt(points / "tensors.tsv"), (points / "metadata.tsv").read_text()],
            "projector": Path(folder, "projector_config.pbtxt").read_text().split(),
        }


def test_tensorboard_reads_what_it_reads_from_pytorch():
    compare(logs, needs="tensorboard", tolerance=1e-6)


def test_bad_values_are_refused_and_a_closed_writer_opens_again(tmp_path):
    require("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from autodiff.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for add, value in (writer.add_scalar, [1, 2]), (writer.add_histogram, [np.nan]), (writer.add_image, [[1]]):
            with pytest.raises(ValueError, match=add.__name__):
                add("tag", value)
        writer.close()
        writer.add_scalar("tag", 2.0)
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("tag")[0].value == 2.0
