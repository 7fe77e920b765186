"""Values as the messages that TensorBoard reads."""

import io
import math
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autodiff import kernels
from autodiff.core import Tensor
from autodiff.lazy import optional_module

optional_module("tensorboard", "tensorboard", "SummaryWriter writes its files with the tensorboard package")

from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata  # noqa: E402
from tensorboard.util.tensor_util import make_tensor_proto  # noqa: E402

# TensorBoard's usual edges of buckets: powers of 1.1 from 1e-12 to 1e20, of both signs.
_POWERS = 1e-12 * 1.1 ** np.arange(774)
_USUAL_EDGES = np.concatenate([-_POWERS[::-1], [0], _POWERS])
_IMAGES_IN_A_ROW = 8


def as_array(value: Any) -> np.ndarray:
    """A tensor's values, or anything that NumPy takes."""
    return (
        kernels.widened(kernels.to_host(value._values("SummaryWriter")))
        if isinstance(value, Tensor)
        else np.asarray(value)
    )


def _of(tag: str, **content: Any) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, **content)])


def _for_plugin(tag: str, plugin: str, values: Any, content: bytes = b"") -> Summary:
    metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin, content=content))
    return _of(tag, tensor=make_tensor_proto(values), metadata=metadata)


def scalar(tag: str, value: Any, new_style: bool = False, double_precision: bool = False) -> Summary:
    """One number."""
    if (array := as_array(value)).size != 1:
        raise ValueError(f"add_scalar: expected one number for {tag!r}, got shape {array.shape}")
    number = float(array.item())
    if new_style:
        return _for_plugin(tag, "scalars", np.array(number, np.float64 if double_precision else np.float32))
    return _of(tag, simple_value=number)


def text(tag: str, content: str) -> Summary:
    """Markdown."""
    return _for_plugin(f"{tag}/text_summary", "text", [content.encode()])


def histogram(tag: str, values: Any, bins: Any, max_bins: int | None) -> Summary:
    """The counts of values, without the empty buckets at either end."""
    values = as_array(values).astype(np.float64).reshape(-1)
    if not (values.size and np.isfinite(values).all()):
        raise ValueError(f"add_histogram: the values of {tag!r} must be finite, and at least one")
    counts, edges = np.histogram(values, _USUAL_EDGES if isinstance(bins, str) and bins == "tensorflow" else bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    if not len(filled := np.flatnonzero(counts)):
        raise ValueError(f"add_histogram: no value of {tag!r} lies in any of the bins")
    # The format has only each bucket's upper edge, so an empty bucket in front gives the first lower one.
    buckets = {"bucket": [0, *counts[filled[0] : filled[-1] + 1]], "bucket_limit": edges[filled[0] : filled[-1] + 2]}
    return raw_histogram(
        tag,
        min=values.min(),
        max=values.max(),
        num=len(values),
        sum=values.sum(),
        sum_squares=values @ values,
        **buckets,
    )


def raw_histogram(tag: str, **fields: Any) -> Summary:
    """A histogram that has been counted already."""
    return _of(tag, histo=HistogramProto(**fields))


def image(tag: str, values: Any, axes: str) -> Summary:
    """A picture of uint8, or of numbers from 0 to 1, whose `axes` are some of "NHWC". Several make a grid."""
    return _of(tag, image=_picture(values, axes))


def sprite(values: Any) -> bytes:
    """Pictures (N, C, H, W) as a PNG file of a square grid, which the projector cuts up again."""
    return _picture(values, "NCHW", math.ceil(math.sqrt(len(values)))).encoded_image_string


def _picture(values: Any, axes: str, side: int | None = None) -> Any:
    from PIL import Image  # which tensorboard requires

    array, axes = as_array(values), axes.upper()
    if array.ndim != len(axes) or len(set(axes)) < len(axes) or not set("HW") <= set(axes) <= set("NHWC"):
        raise ValueError(f"add_image: shape {array.shape} does not have the axes {axes!r}; pass dataformats")
    missing = [axis for axis in "NHWC" if axis not in axes]
    array = array.reshape(array.shape + (1,) * len(missing)).transpose([[*axes, *missing].index(x) for x in "NHWC"])
    if array.dtype != np.uint8:
        array = (array.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    count, height, width, channels = array.shape
    columns = side or min(count, _IMAGES_IN_A_ROW)
    blanks = side * side - count if side else -count % columns
    array = np.pad(array, [(0, blanks), (0, 0), (0, 0), (0, 0)]).reshape(-1, columns, height, width, channels)
    grid = array.swapaxes(1, 2).reshape(-1, columns * width, channels).repeat(3 if channels == 1 else 1, axis=2)
    Image.fromarray(grid).save(file := io.BytesIO(), "PNG")
    sizes = dict(zip(("height", "width", "colorspace"), grid.shape, strict=True))
    return Summary.Image(**sizes, encoded_image_string=file.getvalue())


def audio(tag: str, values: Any, sample_rate: int) -> Summary:
    """One channel of samples from -1 to 1."""
    if (samples := as_array(values).squeeze()).ndim != 1:
        raise ValueError(f"add_audio: expected one channel, got shape {samples.shape}")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, 0, "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    about = {"sample_rate": sample_rate, "num_channels": 1, "length_frames": len(samples), "content_type": "audio/wav"}
    return _of(tag, audio=Summary.Audio(**about, encoded_audio_string=file.getvalue()))


def pr_curve(tag: str, labels: Any, predictions: Any, thresholds: int, weights: Any) -> Summary:
    """Precision and recall of probabilities, at evenly spaced thresholds."""
    from tensorboard.plugins.pr_curve.plugin_data_pb2 import PrCurvePluginData

    labels, weights = as_array(labels).astype(np.float64), 1.0 if weights is None else as_array(weights)
    places = np.floor(as_array(predictions) * (thresholds - 1))
    true, false = (
        np.histogram(places, thresholds, (0, thresholds - 1), weights=x * weights)[0][::-1].cumsum()[::-1]
        for x in (labels, 1 - labels)
    )
    precision, recall = true / np.maximum(true + false, 1e-7), true / max(true[0], 1e-7)
    rows = np.array([true, false, false[0] - false, true[0] - true, precision, recall], np.float32)
    return _for_plugin(tag, "pr_curves", rows, PrCurvePluginData(num_thresholds=thresholds).SerializeToString())


def hparams(
    hparam_dict: Mapping[str, Any], metric_dict: Mapping[str, Any], hparam_domain_discrete: Mapping | None = None
) -> Sequence[Summary]:
    """The three messages that describe a run's settings: its experiment, its start and its end."""
    from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

    experiment, start = api_pb2.Experiment(), plugin_data_pb2.SessionStartInfo()
    for name, value in hparam_dict.items():
        if value is None:
            continue
        value = value.item() if isinstance(value, Tensor | np.generic) else value
        if not isinstance(value, bool | str | int | float):
            raise ValueError(f"add_hparams: {name!r} must be a number, a string or a bool, got {type(value).__name__}")
        field, kind = {bool: ("bool", "BOOL"), str: ("string", "STRING")}.get(type(value), ("number", "FLOAT64"))
        setattr(start.hparams[name], f"{field}_value", value)
        described = experiment.hparam_infos.add(name=name, type=f"DATA_TYPE_{kind}")
        if choices := (hparam_domain_discrete or {}).get(name):
            described.domain_discrete.extend(choices)
    for name in metric_dict:
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=name))
    parts = {
        metadata.EXPERIMENT_TAG: {"experiment": experiment},
        metadata.SESSION_START_INFO_TAG: {"session_start_info": start},
        metadata.SESSION_END_INFO_TAG: {"session_end_info": plugin_data_pb2.SessionEndInfo(status="STATUS_SUCCESS")},
    }
    data = plugin_data_pb2.HParamsPluginData
    return [_of(tag, metadata=metadata.create_summary_metadata(data(**part))) for tag, part in parts.items()]
