"""Process groups and their collective calls, as in `torch.distributed`, over MPI. See docs/distributed.md."""

from autodiff import marks
from autodiff.distributed.collectives import *
from autodiff.distributed.groups import *
from autodiff.distributed.joining import is_torchelastic_launched
from autodiff.distributed.messages import *
from autodiff.distributed.objects import *
from autodiff.distributed.work import Work
from autodiff.errors import DistError
from autodiff.lazy import lazy_names

marks.library(__file__, trusted=True)

DistBackendError = DistNetworkError = DistStoreError = DistError
__getattr__, __dir__ = lazy_names(globals(), {"nn": f"{__name__}.nn"})
