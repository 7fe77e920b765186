"""PyTorch's dtypes and shapes, which under the alias take the place of NumPy's dtypes and of plain tuples.

Arrays keep their NumPy dtypes, and so does `autodiff.dtypes`. Only what a program sees changes. The library also reads
`tensor.dtype`, so each object here hashes and compares as its NumPy dtype does, and NumPy accepts it in place of that.
"""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from autodiff import dtypes
from autodiff.compat import typed_tensors
from autodiff.ops.tensors.properties import Size, size_of

# Dtypes that no tensor can hold, but that libraries name in their tables, with the bytes that an element takes.
_UNSUPPORTED = {
    1: """float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
        qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2
        int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7""",
    2: "bits16",
    4: "complex32 qint32",
}
_GIVING_DTYPES = (
    "get_default_dtype promote_types result_type get_autocast_dtype get_autocast_cpu_dtype get_autocast_gpu_dtype"
)


class dtype(dtypes.StandIn):
    """The type of a tensor's elements, such as `torch.float32`. Each exists once."""

    __module__ = "torch"

    def __init__(self, name: str, itemsize: int, numpy: np.dtype | None) -> None:
        self.name, self.itemsize, self._numpy = name, itemsize, numpy
        self._hash = hash(name if numpy is None else numpy)
        self.is_floating_point, self.is_complex = "float" in name, "complex" in name
        self.is_signed = name.startswith(("int", "qint", "float", "bfloat", "complex")) and name != "float8_e8m0fnu"
        if numpy is not None:
            self.type, self.kind, self.char, self.isnative = numpy.type, numpy.kind, numpy.char, True
            self.dtype = self.__numpy_dtype__ = numpy

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The NumPy dtype. NumPy reads this when it is given the object."""
        if self._numpy is None:
            raise TypeError(f"tapegrad has no tensors of {self}")
        return self._numpy

    def to_real(self) -> Any:
        """The dtype of a complex number's parts; any other dtype itself."""
        return BY_NAME[f"float{4 * self.itemsize}"] if self.is_complex else self

    def to_complex(self) -> Any:
        """The complex dtype whose parts have this one."""
        return (
            self
            if self.is_complex
            else BY_NAME[{"float16": "complex32", "float64": "complex128"}.get(self.name, "complex64")]
        )

    def __eq__(self, other: object) -> bool:
        if other is self or type(other) is dtype or self._numpy is None:
            return other is self
        return other is self._numpy or other is self.type or (isinstance(other, np.dtype) and other == self._numpy)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> str:
        return self.name


_OF_NUMPY = {held: dtype(held.name, held.itemsize, held) for held in dtypes.NUMERIC if held.isnative}
BY_NAME = {named.name: named for named in _OF_NUMPY.values()}
for _itemsize, _names in _UNSUPPORTED.items():
    for _name in _names.split():
        # `finfo` knows the 8-bit floats through ml_dtypes.
        _known = getattr(ml_dtypes, _name, None) if _name.startswith("float8") else None
        BY_NAME[_name] = dtype(_name, _itemsize, _known and np.dtype(_known))


def _giving_ours(function: Callable) -> Callable:
    return functools.wraps(function)(lambda *args, **kwargs: _OF_NUMPY[function(*args, **kwargs)])


# What replaces these attributes of `Tensor`.
dtype_of = property(lambda tensor: _OF_NUMPY[tensor._array.dtype], doc="The type of the elements.")
shape_of = property(lambda tensor: size_of(tensor._array.shape), doc="The length of each axis.")


def install(public: dict[str, Any]) -> None:
    """Make the names in the package's namespace, `public`, give these dtypes."""
    Size.__module__ = public["device"].__module__ = "torch"  # for pickles that PyTorch opens
    public |= {name: _OF_NUMPY[value] for name, value in public.items() if isinstance(value, np.dtype)}
    public |= {name: _giving_ours(public[name]) for name in _GIVING_DTYPES.split()}
    public |= {name: BY_NAME[name] for names in _UNSUPPORTED.values() for name in names.split()}
    public |= {"dtype": dtype, "chalf": BY_NAME["complex32"]}
    for name in typed_tensors.__all__:
        if hasattr(public[name], "dtype"):
            public[name].dtype = _OF_NUMPY[public[name].dtype]
