"""Where this library differs from PyTorch on purpose, a program that says `import torch` gets PyTorch's meaning."""

import pkgutil

from autodiff.conventions import pytorch
from autodiff.random import default_generator

# Each switch of `autodiff.conventions`, with what holds once it is on.
SWITCHES: dict[str, str] = {
    # Modules and optimizers.
    "member_tables": "A new module keeps its members in dicts. Plain lists do not count, and containers take None",
    "live_state_dict": "The state_dict of a module or an optimizer shares its memory",
    "loads_what_fits": "A load_state_dict that fails has loaded the rest, and assign=True replaces the members",
    "sorted_parameter_dicts": "A ParameterDict sorts the keys of a plain dict",
    "type_casts_all": "`module.type(dtype)` casts integer buffers too",
    "lenient_losses": "Losses broadcast their targets, with a warning, and take any label where ±1 is meant",
    "ctc_after_softmax": "The gradient of `ctc_loss` takes it that its input has come through `log_softmax`",
    "lenient_layers": "Softmax guesses its axis, norms ignore num_features, and attention reads out_proj's weights",
    "lenient_optimizers": "A repeated parameter steps twice, state loads unchecked, a scheduler loads no rate",
    # Tensors.
    "own_types": "A `Size` and a device print as PyTorch's do, and a plain tuple is no `Size`",
    "writable_numpy": "`numpy()` and `np.asarray` give an array that can be written, unseen by the tape",
    "numbers_leave_the_tape": "`float(loss)`, `tensor(x)` and `tensor([a, b])` take tensors that require grad",
    "numpy_sees_arrays": "NumPy's functions, such as `np.stack`, treat a tensor that needs no gradient as an array",
    "older_indices": "A uint8 index is a mask, and a short list that holds lists, tensors or slices is a tuple",
    "wrapping_integers": "A Python integer that the tensor's dtype cannot hold wraps around, as in `levels & -4`",
    "resized_out": "`out=` takes the shape of the result",
    "functions_write_inputs": "The `forward` of a `Function` may write its inputs, and say so with `mark_dirty`",
    "writes_beside_saved": "A write through `.data` makes a saved value stale only if the two overlap",
    "fullgraph_warns": "`compile(fullgraph=True)` only warns of what it cannot replay, as PyTorch's limits are others",
    "tensors_in_lists_are_numbers": "In `tensor([a, b])`, a tensor of one element is a number, and dtypes are promoted",
    "constructors_share": "`Tensor(x)` and `FloatTensor(x)` share a tensor's history, and an array's memory",
    "uint8_truth": "`where` takes a uint8 condition, and `any` and `all` of uint8 give uint8",
    "flat_second_derivatives": "`autograd.grad` of a gradient that is constant in an input, as after ReLUs, is zero",
    "aligned_printing": "The numbers of a tensor print in one notation, with all their decimals",
    "devices_are_no_strings": "A `device` equals no string",
    "lenient_functions": "A `Function` takes keywords, returns what is no tensor as it is, and may broadcast gradients",
    "anomalies_are_backward_nans": "`detect_anomaly` looks only for NaNs, and only in the backward pass",
    "mersenne_twister": "A seed gives PyTorch's draws, weights, dropout and shuffles, and a generator has its state",
    "complex_views": "`real`, `imag`, `view_as_real` and `view_as_complex` are views",
    "divides_by_zero_pivots": "`solve_triangular` and `lu_solve` of a singular matrix give infinity or NaN",
    "sequences_are_no_operands": "`[0] * n` repeats the list, `items += x` extends it, and no tensor equals one",
    "empty_median_is_nan": "The `median()` of no floats is NaN",
    # Files.
    "own_files": "`save` writes PyTorch's format, and `load` returns tensors to the GPU that they were saved from",
    # Data.
    "plain_collation": "collation keeps the classes of containers, and knows no detection targets or `get_batch`",
    "torchvision_images": "data sets give PIL images as stored, and a nearest `Resize` of a tensor rounds down",
    "padded_shards": "a `DistributedSampler` repeats items until every rank has as many",
    # Several processes.
    "shares_arguments": "a tensor among the arguments of a spawned process moves to shared memory",
    "process_groups": "a `DistributedSampler` and a `SyncBatchNorm` ask the process group, whatever is wrapped",
}

TORCH, TORCH_PARAMETER = "torch", "torch.nn.parameter"
# Attributes that are too hot for a switch: their owner, their name, what replaces them, and what then holds.
# Owners and replacements are written as "module:name", below `autodiff`.
SWAPS: list[tuple[str, str, str, str]] = [
    # Modules and optimizers.
    ("nn.module:Module", "__getattr__", "nn.module.tables:look_up", "Members are found in those dicts"),
    ("nn.module:Module", "extra_repr", "compat.alias.layer_text:extra_repr", "A module prints as in PyTorch"),
    # Tensors.
    ("core:Tensor", "dtype", "compat.alias.dtype_objects:dtype_of", "`x.dtype` is a `torch.dtype`"),
    ("core:Tensor", "shape", "compat.alias.dtype_objects:shape_of", "`x.shape` is a `Size`"),
    ("core:Tensor", "__copy__", "compat.helpers:shallow_copy", "`copy.copy(x)` shares the memory of `x`"),
    ("core:Tensor", "__module__", "compat.meanings:TORCH", "Libraries that look at a type's name know a tensor"),
    ("parameter:Parameter", "__module__", "compat.meanings:TORCH_PARAMETER", "And they know a parameter"),
    ("utils.checkpoint", "checkpoint", "utils.checkpoint:with_all_options", "`debug=` and its kin are its own"),
    ("core:Tensor", "__array_wrap__", "numpy.protocols:wrap_result", "`np.transpose(x)` and its kin give tensors"),
    ("library:_Namespace", "_lacking", "compat.alias.placeholders:operator", "A missing operator can be mentioned"),
    # Data.
    ("utils.data", "DataLoader", "nn.data.loader.plain:DataLoader", "every worker reads a whole stream; no state"),
    # Several processes.
    ("nn.parallel", "DistributedDataParallel", "nn.parallel.plain:DistributedDataParallel", "the ranks count equally"),
]


def adopt() -> None:
    """Give the whole process PyTorch's meanings."""
    for switch in SWITCHES:
        setattr(pytorch, switch, True)
    default_generator.manual_seed(default_generator.initial_seed())
    for owner, name, replacement, _ in SWAPS:
        setattr(pkgutil.resolve_name(f"autodiff.{owner}"), name, pkgutil.resolve_name(f"autodiff.{replacement}"))
