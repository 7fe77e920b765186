"""`Module`, the base class of layers and models: its members, its state and its hooks."""

from .base import Module
from .hooks import (
    register_module_backward_hook,
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from .state import IncompatibleKeys as _IncompatibleKeys
