"""Logs of a run, which `tensorboard --logdir runs` shows."""

import atexit
import os
import socket
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from autodiff.tensorboard import summary

# isort: split
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.event_file_writer import EventFileWriter

__all__ = ["FileWriter", "SummaryWriter"]
Step = int | None
Time = float | None


class FileWriter(EventFileWriter):
    """One file of events in `log_dir`, which is written in the background, and at the latest when Python exits."""

    def __init__(self, log_dir: Any, max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = "") -> None:
        super().__init__(os.fspath(log_dir), max_queue, flush_secs, filename_suffix)
        atexit.register(self.close)

    def add_summary(self, summary: Any, global_step: Step = None, walltime: Time = None) -> None:
        """Add a `Summary` message."""
        when = time.time() if walltime is None else walltime
        self.add_event(Event(summary=summary, step=None if global_step is None else int(global_step), wall_time=when))

    def close(self) -> None:
        """Write what is waiting, and close the file."""
        atexit.unregister(self.close)
        super().close()


class SummaryWriter:
    """Writes logs for TensorBoard in `log_dir`, by default a new folder under runs/ whose name ends in `comment`.

    Each method takes a `tag`, which names the plot, the value, and the step at which to plot it. With `purge_step`,
    TensorBoard hides what earlier runs in the folder logged from that step on.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = log_dir or os.path.join(
            "runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        )
        self._options = max_queue, flush_secs, filename_suffix
        self.all_writers: dict[str, FileWriter] = {}
        writer = self._get_file_writer()
        if purge_step is not None:
            writer.add_event(Event(step=purge_step, wall_time=time.time(), session_log=SessionLog(status="START")))

    def _get_file_writer(self, folder: str = "") -> FileWriter:
        """The writer of `log_dir` or of a folder in it. After `close`, it starts a new file."""
        if folder not in self.all_writers:
            self.all_writers[folder] = FileWriter(os.path.join(self.log_dir, folder), *self._options)
        return self.all_writers[folder]

    file_writer = property(_get_file_writer)

    def get_logdir(self) -> Any:
        """The folder of the logs."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: Time = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log one number."""
        self.file_writer.add_summary(
            summary.scalar(tag, scalar_value, new_style, double_precision), global_step, walltime
        )

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping, global_step: Step = None, walltime: Time = None
    ) -> None:
        """Log several numbers as the curves of one plot. Each gets a folder of its own."""
        for tag, value in tag_scalar_dict.items():
            writer = self._get_file_writer(f"{main_tag.replace('/', '_')}_{tag}")
            writer.add_summary(summary.scalar(main_tag, value), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        """Log how values of any shape are spread. `bins` is also anything that `np.histogram` takes."""
        self.file_writer.add_summary(summary.histogram(tag, values, bins, max_bins), global_step, walltime)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "CHW"
    ) -> None:
        """Log a picture of uint8, or of numbers from 0 to 1, with the axes `dataformats`."""
        self.file_writer.add_summary(summary.image(tag, img_tensor, dataformats), global_step, walltime)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "NCHW"
    ) -> None:
        """Log a batch of pictures as a grid."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: Step = None, close: bool = True, walltime: Time = None
    ) -> None:
        """Log a Matplotlib figure, or a list of them, and close it if asked."""
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        pictures = []
        for one in figure if isinstance(figure, list) else [figure]:
            (canvas := FigureCanvasAgg(one)).draw()
            pictures.append(np.asarray(canvas.buffer_rgba())[..., :3])
            if close:
                pyplot.close(one)
        self.add_image(tag, np.stack(pictures), global_step, walltime, "NHWC")

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Step = None, sample_rate: int = 44100, walltime: Time = None
    ) -> None:
        """Log a sound, as (L,) or (1, L) samples from -1 to 1."""
        self.file_writer.add_summary(summary.audio(tag, snd_tensor, sample_rate), global_step, walltime)

    def add_text(self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None) -> None:
        """Log Markdown."""
        self.file_writer.add_summary(summary.text(tag, text_string), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        """Log precision against recall, for (N,) `labels` of 0 or 1 and (N,) probabilities."""
        curve = summary.pr_curve(tag, labels, predictions, min(num_thresholds, 127), weights)
        self.file_writer.add_summary(curve, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping | None = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """Log a run's settings with its results, in the folder `run_name`, by default a new one."""
        messages = summary.hparams(hparam_dict, metric_dict, hparam_domain_discrete)
        with SummaryWriter(os.path.join(self.log_dir, run_name or str(time.time()))) as run:
            for message in messages:
                run.file_writer.add_summary(message, global_step)
            for name, value in metric_dict.items():
                run.add_scalar(name, value, global_step)

    def add_embedding(
        self,
        mat: Any,
        metadata: Sequence | None = None,
        label_img: Any = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Give the projector (N, D) points, with a label or a row of labels for each, and (N, C, H, W) pictures."""
        from tensorboard.plugins.projector import EmbeddingInfo

        points, step = summary.as_array(mat), f"{global_step or 0:05}"
        if points.ndim != 2 or any(x is not None and len(x) != len(points) for x in (metadata, label_img)):
            raise ValueError(f"add_embedding: expected (N, D) points with N labels or pictures, got {points.shape}")
        folder = f"{step}/{tag.replace('%', '%25').replace('/', '%2f')}"
        (place := Path(self.log_dir, folder)).mkdir(parents=True, exist_ok=True)
        np.savetxt(place / "tensors.tsv", points, "%.9g", "\t")
        entry = EmbeddingInfo(tensor_name=f"{tag}:{step}", tensor_path=f"{folder}/tensors.tsv")
        if metadata is not None:
            labels = metadata.tolist() if hasattr(metadata, "tolist") else metadata
            rows = [metadata_header, *labels] if metadata_header else [[label] for label in labels]
            (place / "metadata.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")
            entry.metadata_path = f"{folder}/metadata.tsv"
        if label_img is not None:
            (place / "sprite.png").write_bytes(summary.sprite(label_img))
            entry.sprite.image_path = f"{folder}/sprite.png"
            entry.sprite.single_image_dim.extend([label_img.shape[3], label_img.shape[2]])
        with open(Path(self.log_dir, "projector_config.pbtxt"), "a", encoding="utf-8") as config:
            config.write(f"embeddings {{\n{entry}}}\n")

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """Warn that no graph is logged. `ad.draw` and `nn.summary` show a model."""
        warnings.warn("add_graph logs nothing in tapegrad: autodiff.draw(output) shows the graph", stacklevel=2)

    def flush(self) -> None:
        """Write what is waiting."""
        for writer in self.all_writers.values():
            writer.flush()

    def close(self) -> None:
        """Write what is waiting, and close the files."""
        while self.all_writers:
            self.all_writers.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
