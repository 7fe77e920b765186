"""Training one model on several processes or hosts, over MPI. See docs/parallel.md."""

from .collectives import *
from .replicas import *
