"""The building blocks of well-known networks, with torchvision's names and keys where it has them."""

from .attending import *
from .branches import *
from .context import *
from .residual import *
from .stacks import *
from .stacks import Maker
