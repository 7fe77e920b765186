"""Weights from a URL, and models from a repository that has a hubconf.py. The cache is the one that PyTorch uses."""

from urllib.parse import urlparse  # which libraries import from PyTorch's hub

from autodiff.hub.downloads import *
from autodiff.hub.downloads import HASH_REGEX, _get_torch_home
from autodiff.hub.repositories import *
