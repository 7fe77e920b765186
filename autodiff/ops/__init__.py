"""The ops, a family to a file. Importing one attaches its methods to Tensor."""

from autodiff.ops.routes import short
