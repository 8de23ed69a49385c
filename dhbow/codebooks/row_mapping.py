"""Per-row outputs of a fitted model: a NumPy array that is computed in blocks, or a Dask array for Dask input."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dhbow.data.array_sources import is_lazy_array
from dhbow.data.lazy_rows import LazyRows, should_run_in_process
from dhbow.parallel.lazy_reduction import stack_blocks_lazily
from dhbow.parallel.map_reduce import run_blocks
from dhbow.utils.slicing import get_block_size, make_slices

if TYPE_CHECKING:
    import dask.array as da

type RowOutput = np.ndarray | da.Array


def is_dask_array(value: object) -> bool:
    """Return whether `value` is a Dask array, or an xarray DataArray around one."""
    if not is_lazy_array(value):
        return False
    from dask.base import is_dask_collection

    return is_dask_collection(value)


def _apply_to_block(function: Callable[[np.ndarray], np.ndarray], block: LazyRows) -> np.ndarray:
    """Return the output of `function` with two axes."""
    return function(block.read()).reshape(len(block), -1)


def _sum_block(function: Callable[[np.ndarray], np.ndarray], block: LazyRows) -> float:
    return float(function(block.read()).sum())


@dataclass(frozen=True)
class RowMapping:
    """A single-threaded function from (n_rows, n_dims) floats to an output of shape (n_rows, *output_shape)."""

    stage: str
    function: Callable[[np.ndarray], np.ndarray]  # holds the model, and is sent to each worker once
    dtype: np.dtype
    output_shape: tuple[()] | tuple[int] = ()
    n_intermediate_values: int = 0  # that `function` allocates for each row

    def _split_into_blocks(self, rows: LazyRows) -> list[LazyRows]:
        block_size = get_block_size(max(rows.n_dims, self.n_intermediate_values, *self.output_shape))
        float_rows = rows.as_floats()
        return [float_rows[row_slice] for row_slice in make_slices(len(rows), block_size)]

    def apply(self, rows: LazyRows, is_lazy: bool, in_process: bool = False) -> RowOutput:
        """Return the output for all `rows`. With `is_lazy`, return a Dask array and compute nothing."""
        apply_to_block = partial(_apply_to_block, self.function)
        empty_output = np.empty((0, *(self.output_shape or [1])), self.dtype)
        if is_lazy:
            output = stack_blocks_lazily(
                self.stage, apply_to_block, self._split_into_blocks(rows.defer()), empty_output
            )
        else:
            in_process = in_process or should_run_in_process(rows)
            outputs = run_blocks(self.stage, apply_to_block, self._split_into_blocks(rows), in_process=in_process)
            output = np.concatenate([empty_output, *outputs])
        return output if self.output_shape else output[:, 0]

    def compute_mean(self, rows: LazyRows) -> float:
        """Return the mean of a scalar output, without holding it for all `rows`. It is NaN if there are none."""
        sum_block = partial(_sum_block, self.function)
        sums = run_blocks(self.stage, sum_block, self._split_into_blocks(rows), in_process=should_run_in_process(rows))
        return math.fsum(sums) / len(rows) if sums else math.nan
