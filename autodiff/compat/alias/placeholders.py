"""Names that libraries import, or derive classes from, for features that we lack. Each raises when it is used.

A placeholder misleads `hasattr`, so a name belongs here only if a library cannot be imported without it.
"""

import functools
from typing import Any

# For each path below `torch`, its names.
NAMES: dict[str, str] = {
    "": "PyTorchFileReader Stream SymBool SymFloat SymInt",
    "_C": "Graph Value",
    "_subclasses": "FakeTensor",
    "cuda": "CUDAGraph Stream StreamContext graph",
    "nn.attention.flex_attention": "AuxRequest BlockMask create_block_mask flex_attention",
    "distributions": """
        AffineTransform Beta Binomial Cauchy Dirichlet Exponential Gamma Geometric Laplace NegativeBinomial
        LogisticNormal OneHotCategorical Pareto Poisson StudentT TransformedDistribution
    """,
    "distributed": "DeviceMesh FileStore TCPStore init_device_mesh",
    "distributed.device_mesh": "DeviceMesh init_device_mesh",
    "distributed.algorithms.ddp_comm_hooks.post_localSGD_hook": "PostLocalSGDState",
    "distributed.algorithms.join": "Join",
    "distributed._composable.fsdp": "fully_shard",
    "distributed._functional_collectives": "all_to_all_single_autograd wait_tensor",
    "distributed.fsdp": "CPUOffload CPUOffloadPolicy FSDPModule FullyShardedDataParallel MixedPrecisionPolicy "
    "ShardingStrategy",
    "distributed.fsdp.fully_sharded_data_parallel": "FullyShardedDataParallel",
    "distributed.fsdp.wrap": "transformer_auto_wrap_policy",
    "distributed.optim": "DistributedOptimizer PostLocalSGDOptimizer ZeroRedundancyOptimizer",
    "distributed.tensor": "DTensor distribute_tensor",
    "distributed.tensor._utils": "compute_local_shape_and_global_offset",
    "distributed.tensor.placement_types": "_StridedShard",
    "distributions.relaxed_bernoulli": "RelaxedBernoulli",
    "distributions.wishart": "Wishart",
    "utils.cpp_extension": "load",
    "utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
    "fx": "Graph GraphModule Node Proxy Tracer symbolic_trace",
    "jit": "ScriptFunction RecursiveScriptModule load save",
    "nn.parallel.scatter_gather": "scatter",
    "onnx": "export",
    "onnx.symbolic_opset11": "",
    "onnx.operators": "",
    "_custom_ops": "",
    "utils.data": "IterDataPipe MapDataPipe",
}


@functools.cache
def placeholder(module: str, name: str) -> type:
    """A class that has no instances, so it serves in annotations, in `isinstance` and as a base."""

    def refuse(cls: type, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"tapegrad has no {module}.{name}: turn off what uses it, or run this on PyTorch")

    return type(name, (), {"__new__": refuse, "__module__": module, "__class_getitem__": lambda cls, item: cls})
