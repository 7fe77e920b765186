"""What `from torch.X import *` gives. It leaves out our additions, which would hide a program's names of its own."""

from types import ModuleType
from typing import Any

from autodiff import inspection

# Our additions: the modules below `autodiff` that hold nothing else, and the names of the rest.
_OWN_MODULES = """
    lazy nn.blocks nn.classic nn.inspection nn.layers.structured_filters nn.train optim.learned optim.minimization
"""
_OWN_NAMES = """
    ActivationEnsemble AvgUnpool1d AvgUnpool2d AvgUnpool3d BatchRenorm1d BatchRenorm2d BatchRenorm3d CausalConv1d
    CenterLoss CosMinusX DeformConv2d DepthwiseSeparableConv2d DiceLoss LargeMarginSoftmaxLoss MLPConv MaxSigmoid
    Maxout MinSin MultiTaskLoss Permute ResizeConv2d SigmoidFocalLoss Sine SoftmaxFocalLoss SpatialPyramidPool
    SpatialTransformer SpatiallySeparableConv2d StochasticDepth StochasticPool1d StochasticPool2d StochasticPool3d
    Swish XPlusSinc

    avg_unpool1d avg_unpool2d avg_unpool3d batch_renorm center_loss cos_minus_x deform_conv2d dice_loss
    large_margin_softmax_loss max_sigmoid maxout min_sin sigmoid_focal_loss softmax_focal_loss spatial_pyramid_pool
    stochastic_pool1d stochastic_pool2d stochastic_pool3d swish x_plus_sinc

    BFGS DFP Newton BucketBatchSampler TextDataset WorkerInfo make_grid save_image T_co TYPE_CHECKING
"""
# Names that we have at the top level, and PyTorch has elsewhere or not at all.
_OWN_AT_TOP = """
    as_torch checkpoint elementwise functional_call grad gradcheck GradcheckError hessian hvp is_convex jacfwd jacobian
    jacrev jvp primitive taylor value_and_grad vjp
"""
_PREFIXES, _NAMES = tuple(f"autodiff.{module}" for module in _OWN_MODULES.split()), frozenset(_OWN_NAMES.split())
# The modules that PyTorch's own listings include.
_SUBMODULES = "functional", "init", "lr_scheduler", "parallel", "parameter", "parametrize", "rnn", "swa_utils", "utils"


def _is_shared(name: str, value: Any, submodules: bool) -> bool:
    if isinstance(value, ModuleType):
        return submodules and name in _SUBMODULES
    return not (getattr(value, "__module__", None) or "").startswith(_PREFIXES)


def shared_names(module: ModuleType, submodules: bool = False) -> list[str]:
    """The public names of one of our modules that PyTorch has too."""
    public = vars(module).get("__all__") or [name for name in dir(module) if not name.startswith("_")]
    own = _NAMES.union(_OWN_AT_TOP.split(), inspection.FILES) if module.__name__ == "torch" else _NAMES
    return [name for name in public if name not in own and _is_shared(name, getattr(module, name), submodules)]
