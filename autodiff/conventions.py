"""Switches for the places where this library differs from PyTorch on purpose.

Each is named for what PyTorch does, and is off in a native program. `compat/meanings.py` turns them on for a program
that says `import torch`, and describes each.
"""

from collections.abc import Callable

# What is called after a switch is set, to drop whatever has been worked out from the old setting.
on_change: list[Callable[[], None]] = []


class _Switches:
    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        for callback in on_change:
            callback()


class _PyTorch(_Switches):
    # Modules and optimizers.
    member_tables = False
    live_state_dict = False
    loads_what_fits = False
    sorted_parameter_dicts = False
    type_casts_all = False
    lenient_losses = False
    ctc_after_softmax = False
    lenient_layers = False
    lenient_optimizers = False

    # Tensors.
    own_types = False
    wrapping_integers = False
    writable_numpy = False
    numbers_leave_the_tape = False
    numpy_sees_arrays = False
    older_indices = False
    resized_out = False
    lenient_functions = False
    anomalies_are_backward_nans = False
    mersenne_twister = False
    tensors_in_lists_are_numbers = False
    constructors_share = False
    uint8_truth = False
    flat_second_derivatives = False
    aligned_printing = False
    devices_are_no_strings = False
    fullgraph_warns = False
    functions_write_inputs = False
    writes_beside_saved = False
    complex_views = False
    divides_by_zero_pivots = False
    sequences_are_no_operands = False
    empty_median_is_nan = False

    # Files.
    own_files = False

    # Data.
    plain_collation = False
    padded_shards = False
    torchvision_images = False

    # Several processes.
    process_groups = False
    shares_arguments = False


pytorch = _PyTorch()
