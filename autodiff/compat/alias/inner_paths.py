"""Where we keep what PyTorch has at other paths. Keys are paths below `torch`, and values paths below `autodiff`."""

# These modules of ours only share a name with PyTorch's.
UNRELATED = {"compiler", "ops"}


def _each(package: str, modules: str, *homes: str) -> dict[str, tuple[str, ...]]:
    return {f"{package}.{module}".strip("."): homes for module in modules.split()}


_LAYERS = "nn", "nn.module", "nn.module.*", "nn.layers.*"
# The file of `nn.layers` that holds the layers of each of PyTorch's.
_FILES = {name: name for name in ("activation", "lazy", "linear", "padding", "pooling", "transformer")}
_FILES |= dict.fromkeys(["batchnorm", "instancenorm", "normalization"], "normalization")
_FILES |= {"container": "containers", "conv": "convolution", "dropout": "dropouts", "loss": "losses"}
_FILES |= {"rnn": "recurrent", "sparse": "embeddings", "upsampling": "resizing"}
LAYER_FILES = {f"nn.modules.{theirs}": ours for theirs, ours in _FILES.items()}
# The modules in which to look for a name, in order. "" is `autodiff`, and `.*` is every module of a package.
HOMES: dict[str, tuple[str, ...]] = {
    "": ("",),
    **_each("", "functional _tensor utils.dlpack", ""),
    # These are where PyTorch has them. They are listed so that a name which they lack can be a placeholder.
    **_each("", "fft func hub library linalg overrides profiler random serialization sparse special testing"),
    **_each("nn", "init parameter utils.parametrizations utils.parametrize utils.prune utils.rnn"),
    **_each("optim", "lr_scheduler optimizer swa_utils"),
    **_each("", "autograd.function autograd.functional autograd.graph utils.checkpoint utils._pytree"),
    "autograd.grad_mode": ("grad_mode",),
    "autograd.gradcheck": ("autograd.checks", "autograd.finite_differences.verdicts"),
    "cuda.memory": ("cuda",),
    "cuda.random": ("cuda",),
    "autograd.variable": ("autograd",),
    "autograd.anomaly_mode": ("autograd",),
    "amp.autocast_mode": ("amp",),
    "amp.grad_scaler": ("amp",),
    **_each("cuda.amp", "autocast_mode grad_scaler", "cuda.amp"),
    # Modules and optimizers.
    **_each("", "_utils utils._foreach_utils", "compat.helpers"),
    "nn.modules": _LAYERS,
    **_each("nn.modules", "adaptive channelshuffle distance flatten fold module pixelshuffle", *_LAYERS),
    **{path: (f"nn.layers.{file}", *_LAYERS) for path, file in LAYER_FILES.items()},
    "nn.modules.utils": ("compat.helpers", *_LAYERS),
    **_each("nn.utils", "clip_grad convert_parameters spectral_norm weight_norm", "nn.utils", "nn.utils.*"),
    **_each("nn.parallel", "data_parallel distributed", "nn.parallel", "nn"),
    **_each("optim", "adadelta adagrad adam adamax adamw asgd lbfgs nadam radam rmsprop rprop sgd", "optim"),
    **_each("optim", "sparse_adam", "optim"),
    # Several processes.
    **_each("distributed", "distributed_c10d constants", "distributed", "distributed.groups"),
    "_C._distributed_c10d": ("distributed",),
    "multiprocessing.spawn": (),  # listed, so that importing it does not hide the function `spawn`
    "distributed.nn.functional": ("distributed.nn",),
    # Profiles and logs.
    **_each("autograd", "profiler profiler_util", "profiler.older"),
    "utils.flop_counter": ("profiler.flops",),
    "utils.tensorboard.writer": ("tensorboard.writer",),
    "utils.tensorboard.summary": ("tensorboard.summary",),
    "futures": ("distributed.futures",),
    # Data.
    **_each("utils.data", "distributed _utils _utils.worker", "utils.data", "nn.data.worker_info"),
    "utils.data._utils.collate": ("nn.data.collate",),
}

_OPTIMIZED = {"OptimizedModule": "compat.alias.compiling:OptimizedModule"}
# Names that we spell otherwise, or keep elsewhere, by module: {PyTorch's name: "module:our name", or "module"}.
RENAMED: dict[str, dict[str, str]] = {
    "compiler": {"compile": "compat.alias.compiling:compile"},
    **dict.fromkeys(["_dynamo", "_dynamo.eval_frame"], _OPTIMIZED),
    "_higher_order_ops.associative_scan": {"associative_scan": "compat.alias.compiling:associative_scan"},
    "jit": {"ScriptModule": "compat.alias.compiling:ScriptModule"},
    "return_types": dict.fromkeys(["max", "min", "sort", "topk", "median"], "ops.reduce.sorting:ValuesIndices"),
    "": {
        "compile": "compat.alias.compiling:compile",
        "ops": "library:ops",
        "_segment_reduce": ":segment_reduce",
        "set_anomaly_enabled": "autograd:set_detect_anomaly",
        "_softmax_backward_data": "ops.neural.softmax:input_gradient",
        "Future": "distributed.futures:Future",
        "ScriptModule": "compat.alias.compiling:ScriptModule",
    },
    "_C": {
        **{name: f"library:{name}" for name in ("DispatchKey", "DispatchKeySet", "_ExcludeDispatchKeyGuard")},
        **{name: f"overrides:{name}" for name in ("DisableTorchFunction", "DisableTorchFunctionSubclass")},
        "_disabled_torch_function_impl": "ops.overriding:disabled",
        **dict.fromkeys(["_TensorBase", "TensorBase"], ":Tensor"),
    },
    # Until a model is converted, which it never is here, these change nothing.
    **{
        path: dict.fromkeys(["QuantStub", "DeQuantStub"], "nn:Identity") for path in ("ao.quantization", "quantization")
    },
    "_tensor": {"_convert": "overrides.subclasses:_converted"},
    "_tensor_str": {"printoptions": "ops.tensors.printing:printoptions"},
    "distributed.utils": {"_sync_module_states": "nn.parallel.plain:sync_module_states"},
    "_C._distributed_c10d": {"Reducer": "nn.parallel.plain:Reducer"},
    "utils.hooks": {"RemovableHandle": "autograd:RemovableHandle"},
    "nn.modules.batchnorm": {"_NormBase": "nn.layers.normalization:_Tracking"},
    "nn.modules.dropout": {"_DropoutNd": "nn.layers.dropouts:_Dropout"},
    "nn.modules.linear": {"NonDynamicallyQuantizableLinear": "nn:Linear"},
    "nn.modules.pooling": {
        f"_{name}PoolNd": f"nn.layers.pooling:_{name}Pool" for name in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
    },
    "nn": {"grad": "nn.grad", "NLLLoss2d": "nn:NLLLoss"},
    "nn.utils.init": {"skip_init": "nn.utils:skip_init"},
    "nn.utils.stateless": {"functional_call": "func:functional_call"},
    "nn.utils.weight_norm": {"WeightNorm": "nn.utils.weight_scaling:_ByLength"},
    "nn.utils.spectral_norm": {"SpectralNorm": "nn.utils.weight_scaling:_BySpectrum"},
    "nn.parallel": {"DataParallel": "nn:DataParallel"},
    "nn.functional": {"grad": "nn.grad", "Tensor": ":Tensor"},
    "utils.data": {
        "_BaseDataLoaderIter": "nn.data.loader.plain:BatchIterator",
        "_SingleProcessDataLoaderIter": "nn.data.loader.plain:LocalIterator",
        "_MultiProcessingDataLoaderIter": "nn.data.loader.plain:WorkersIterator",
        "_InfiniteConstantSampler": "nn.data.loader.plain:Endless",
        "_T_co": "nn.data.dataset:Item",
        "T_co": "nn.data.dataset:Item",
    },
}
