"""Stand-ins for what PyTorch has and we lack. Each raises when it is used.

Libraries mention far more of PyTorch than a program uses: in imports, annotations, base classes and `isinstance`. So
code that simply names something missing gets a placeholder. Code that tests for it, by `hasattr`, `getattr` or a `try`
block, is told that it is missing, and can take its other path.
"""

import dis
import functools
import sys
from types import FrameType
from typing import Any, NoReturn

ADVICE = "(torch is tapegrad here: if PyTorch has it, see what is missing in docs/porting.md, or run this on PyTorch)"

# For each path below `torch`, the names that exist even for code that tests for them, since a library needs that.
NAMES: dict[str, str] = {
    "": "PyTorchFileReader Stream SymBool SymFloat SymInt",
    "_C": "Graph Value",
    "_subclasses": "FakeTensor",
    "cuda": "CUDAGraph Stream StreamContext graph",
    "nn.attention.flex_attention": "AuxRequest BlockMask create_block_mask flex_attention",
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
    "utils.cpp_extension": "load",
    "utils.data.datapipes.iter.combinatorics": "ShufflerIterDataPipe",
    "fx": "Graph GraphModule Node Proxy Tracer symbolic_trace",
    "jit": "ScriptFunction RecursiveScriptModule load save",
    "nn.parallel.scatter_gather": "scatter",
    "onnx.symbolic_opset11": "",
    "onnx.operators": "",
    "_custom_ops": "",
    "utils.data": "IterDataPipe MapDataPipe",
}


class _Placeholder(type):
    """The class of placeholders. They are classes without instances, so they serve in annotations and as bases."""

    def __getattr__(cls, name: str) -> Any:
        if _is_stand_in(cls) and not name.startswith("__") and is_taken_for_granted(sys._getframe(1)):
            return placeholder(f"{cls.__module__}.{cls.__name__}", name)
        raise AttributeError(f"{cls!r} has no attribute {name!r}")

    def __setattr__(cls, name: str, value: Any) -> None:
        if _is_stand_in(cls) and not name.startswith("__"):  # it may be a setting that would change a result
            cls._refuse()
        super().__setattr__(name, value)

    def __bool__(cls) -> bool:
        return cls._refuse() if _is_stand_in(cls) else True

    def __iter__(cls) -> NoReturn:
        return cls._refuse()  # type: ignore[misc]

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __repr__(cls) -> str:
        return f"<{cls.__module__}.{cls.__name__}, which tapegrad lacks>" if _is_stand_in(cls) else super().__repr__()


def _is_stand_in(cls: type) -> bool:
    """Whether it is a placeholder itself, and not a class that was derived from one."""
    return "_refuse" in vars(cls)


@functools.cache
def placeholder(module: str, name: str) -> type:
    """What stands for `module.name`."""
    if name.endswith(("Error", "Exception", "Warning")):  # nothing raises these, so they can be real
        return type(name, (Warning if name.endswith("Warning") else Exception,), {"__module__": module})

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"tapegrad has no {module}.{name}: turn off what uses it {ADVICE}")

    namespace = {"__new__": refuse, "_refuse": refuse, "__module__": module, "__init_subclass__": _any_options}
    return _Placeholder(name, (), namespace)


def operator(namespace: Any, name: str) -> type:
    """What `torch.ops.NAMESPACE.name` gives if there is no such operator."""
    if not is_taken_for_granted(sys._getframe(2)):
        raise AttributeError(f"the namespace {namespace._name!r} has no operator {name!r} {ADVICE}")
    return placeholder(f"torch.ops.{namespace._name}", name)


def _any_options(cls: type, **options: Any) -> None:
    pass


_MENTIONS = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM", "IMPORT_NAME"}


def is_taken_for_granted(frame: FrameType | None) -> bool:
    """Whether a frame is at a plain `a.b` or an import statement, with no `try` or `with` around it."""
    if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _MENTIONS:
        return False
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return not any(handler.start <= frame.f_lasti < handler.end for handler in handlers)


def is_import_taken_for_granted() -> bool:
    """The same, for the statement that the calling finder serves."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        if frame.f_code.co_name == "_handle_fromlist":  # `from a import b` asks for a module before it asks for a name
            return False
        frame = frame.f_back
    return is_taken_for_granted(frame)
