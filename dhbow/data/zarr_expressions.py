"""Recognizes a Dask array that is an elementwise function of one Zarr array.

Such a function gives the same values on any range of rows, so it is applied to Zarr's chunks instead of Dask's. They
are usually far smaller, and so need less memory, fit in the CPU cache, and let a block read only its own rows.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import dask.array as da
    import zarr
    from dask.task_spec import GraphNode

_OPERATOR_NAMES = "abs neg pos invert add sub mul truediv floordiv mod pow lt le eq ne ge gt and_ or_ xor"


@dataclass(frozen=True, eq=False)
class ElementwiseFunction:
    """A graph of elementwise operations on the value of `input_key`."""

    nodes: Mapping[Hashable, GraphNode]
    input_key: Hashable
    output_key: Hashable

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        from dask.core import get
        from dask.task_spec import DataNode

        return get({**self.nodes, self.input_key: DataNode(self.input_key, rows)}, self.output_key)


def _is_elementwise(layer: Any) -> bool:
    """Return whether each output value of `layer` depends only on its operands' values at the same index."""
    from dask.array.chunk import astype
    from dask.blockwise import Blockwise

    if not isinstance(layer, Blockwise):
        return False
    function = getattr(layer.task, "func", None)
    known_functions = [astype, np.clip, np.where, *operator.attrgetter(*_OPERATOR_NAMES.split())(operator)]
    is_ufunc = isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
    if not (is_ufunc or any(function is known_function for known_function in known_functions)):
        return False
    return all(
        isinstance(operand, int | float | np.generic) if axes is None else axes == layer.output_indices[-len(axes) :]
        for operand, axes in layer.indices
    )


def _make_elementwise_node(name: str, layer: Any) -> GraphNode:
    """Return the task of an elementwise `layer`, with the layers that it reads as its dependencies."""
    from dask.blockwise import blockwise_token
    from dask.task_spec import DataNode

    operands = {
        blockwise_token(index): DataNode(None, operand) if axes is None else operand
        for index, (operand, axes) in enumerate(layer.indices)
    }
    return layer.task.substitute(operands, key=name)


def _find_constant_row(layer: Mapping[Hashable, object]) -> np.ndarray | None:
    """Return the value of `layer` if that is one NumPy array that broadcasts along the rows."""
    value = next(iter(layer.values())) if len(layer) == 1 else None
    return value if type(value) is np.ndarray and value.shape[:-1] in ((), (1,)) else None


def find_zarr_expression(array: da.Array) -> tuple[zarr.Array, ElementwiseFunction | None] | None:
    """Return the Zarr array from which `array` is computed elementwise, and the function, unless that is the identity.

    Return None if `array` has any other graph. Operands may be scalars, or NumPy arrays with one value per column.
    """
    from dask.array.core import getter, getter_nofancy
    from dask.task_spec import DataNode

    layers = dict(getattr(array.__dask_graph__(), "layers", {}))
    input_name = next((name for name in layers if f"original-{name}" in layers), None)
    if input_name is None:
        return None
    import zarr

    original_name = f"original-{input_name}"
    original = layers.pop(original_name)[original_name]
    is_view = getattr(layers.pop(input_name).task, "func", None) in (getter, getter_nofancy)
    if not (is_view and isinstance(original, zarr.Array) and original.shape == array.shape):
        return None
    if array.name == input_name:
        return original, None

    nodes: dict[Hashable, GraphNode] = {}
    for name, layer in layers.items():
        if _is_elementwise(layer):
            nodes[name] = _make_elementwise_node(name, layer)
        elif (constant_row := _find_constant_row(layer)) is not None:
            nodes[name] = DataNode(name, constant_row)
        else:
            return None
    function = ElementwiseFunction(nodes, input_name, array.name)
    # `map_blocks` can declare a wrong data type, which the general reader reports.
    has_declared_dtype = function(np.empty((0, array.shape[1]), original.dtype)).dtype == array.dtype
    return (original, function) if has_declared_dtype else None
