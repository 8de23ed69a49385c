"""Conversion of a collection to a lazy xarray Dataset."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from dhbow.data.annotated_clips import AnnotatedClips
from dhbow.data.descriptor_set import DescriptorSet
from dhbow.errors import DhbowError

if TYPE_CHECKING:
    import xarray as xr


def _make_set_dataset(descriptor_set: DescriptorSet, prefix: str) -> xr.Dataset:
    import dask.array as da
    import xarray as xr

    schema = descriptor_set.schema
    row_dimension = f"{prefix}row"
    descriptors = descriptor_set.get_rows().to_dask_array()
    row_indices = da.arange(len(descriptors), chunks=(descriptors.chunks[0],))
    clip_stops = da.from_array(np.cumsum(descriptor_set.sizes), chunks=-1)
    clip_indices = da.searchsorted(clip_stops, row_indices, side="right") if len(descriptors) else row_indices

    # JSON text, unlike a dictionary, is a valid attribute in netCDF files.
    attributes = {"channels": json.dumps(schema.channels), "origin": json.dumps(schema.origin)}
    dataset = xr.Dataset(
        {f"{prefix}descriptors": ((row_dimension, f"{prefix}dimension"), descriptors, attributes)},
        coords={
            # This attribute marks a contiguous ragged array in the CF conventions.
            f"{prefix}n_rows": ("clip", descriptor_set.sizes.copy(), {"sample_dimension": row_dimension}),
            f"{prefix}clip_index": (row_dimension, clip_indices),
        },
    )
    if schema.has_positions:
        positions = descriptor_set.get_rows("positions").to_dask_array().rechunk({0: descriptors.chunks[0]})
        dataset[f"{prefix}positions"] = ((row_dimension, "coordinate"), positions)
        dataset.coords["coordinate"] = ["x", "y", "t"]
    return dataset


def make_dataset(clips: AnnotatedClips, sets: Mapping[str, DescriptorSet]) -> xr.Dataset:
    try:
        import xarray as xr
    except ModuleNotFoundError as error:
        raise DhbowError("Collection.to_xarray requires xarray. Install it with: pip install xarray") from error

    datasets = [_make_set_dataset(rows, f"{name}_" if len(sets) > 1 else "") for name, rows in sets.items()]
    columns = {"label": clips.labels, "group": clips.groups, "split": clips.splits, "duration": clips.durations}
    if clips.is_timed:
        columns["spans"] = clips.table.get_column("spans")
    coordinates = {name: ("clip", values.copy()) for name, values in columns.items()}
    return xr.merge(datasets, compat="override", join="exact").assign_coords(coordinates | {"clip": clips.names})
