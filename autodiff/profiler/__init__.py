"""`torch.profiler`'s interface to `ad.profile`: events, schedules and traces. See docs/inspecting.md."""

from autodiff.profiler.events import *
from autodiff.profiler.flops import *
from autodiff.profiler.profiler import *
from autodiff.profiler.timeline import *
