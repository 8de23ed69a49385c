"""Labels, distances and inertia of rows under fitted k-means words."""

from functools import partial

import numpy as np

from dhbow.codebooks.flat import Codebook, search_on_threads
from dhbow.codebooks.kmeans.assignment import Assigner, assign_rows
from dhbow.codebooks.kmeans.statistics import compute_squared_error
from dhbow.codebooks.row_mapping import RowMapping, RowOutput
from dhbow.codebooks.training_data import TrainingData
from dhbow.utils.arrays import scale_to_unit_length


def _assign_unit_rows(codebook: Codebook, rows: np.ndarray) -> np.ndarray:
    return codebook.assign(scale_to_unit_length(rows))


def predict_labels(data: TrainingData, words: np.ndarray, in_process: bool = False) -> np.ndarray:
    """Return the (n_rows,) int32 index of each row's nearest word. `in_process` keeps the tasks off the cluster."""
    rows = data.all_rows.rows
    if data.is_materialized and len(rows.sources) == 1 and rows.row_indices is None:
        # A view in the source's data type, which the search converts one block at a time.
        array = rows.sources[0][rows.starts[0] :][: len(rows)]
        nearest_words, _ = search_on_threads(Codebook(words), array, 1, False)
        return nearest_words[:, 0]
    return assign_rows(data, Assigner(words), None, "assign", in_process or data.in_process)


def predict_labels_lazily(data: TrainingData, words: np.ndarray) -> RowOutput:
    """Return the result of `predict_labels` as a Dask array, without reading any rows."""
    codebook = Codebook(words.copy())
    function = partial(_assign_unit_rows, codebook) if data.unit_length else codebook.assign
    return RowMapping("assign", function, np.dtype(np.int32)).apply(data.all_rows.rows, is_lazy=True)


def compute_inertia(data: TrainingData, words: np.ndarray, in_process: bool = False) -> float:
    """Return the weighted sum of the squared Euclidean or cosine distances to the nearest word."""
    sq_error = compute_squared_error(data, words, "inertia", in_process or data.in_process)
    # For unit vectors, the squared distance is twice the cosine distance.
    return sq_error / 2 if data.unit_length else sq_error


def compute_word_distances(data: TrainingData, words: np.ndarray, is_lazy: bool) -> RowOutput:
    """Return the (n_rows, n_words) Euclidean distances, or cosine distances if `data` has unit length."""
    compute_distances = _compute_cosine_distances if data.unit_length else _compute_euclidean_distances
    mapping = RowMapping("distances", partial(compute_distances, words.copy()), data.dtype, (len(words),))
    return mapping.apply(data.all_rows.rows, is_lazy, in_process=True)


def _compute_cosine_distances(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.maximum(1 - scale_to_unit_length(rows) @ words.T, 0).astype(rows.dtype, copy=False)


def _compute_euclidean_distances(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # Centering avoids cancellation in ‖x‖² - 2 x·μ + ‖μ‖² when the data is far from the origin.
    center = words.mean(axis=0, dtype=np.float64)
    centered_rows = rows - center
    centered_words = words - center
    distances = centered_rows @ (-2 * centered_words.T)
    distances += np.einsum("ij,ij->i", centered_rows, centered_rows)[:, None]
    distances += np.einsum("ij,ij->i", centered_words, centered_words)
    np.maximum(distances, 0, out=distances)
    np.sqrt(distances, out=distances)
    return distances.astype(rows.dtype, copy=False)
