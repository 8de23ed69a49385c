"""Base classes of the encoders whose codebooks are trees."""

import math
from abc import abstractmethod
from functools import partial
from typing import Literal

import numpy as np

from dhbow.codebooks.training_data import TrainingData
from dhbow.codebooks.tree.model import Tree
from dhbow.codebooks.tree.quantizer import TreeQuantizer, assign_tree_chain
from dhbow.codebooks.tree.training import INT8_MAX, TreeTrainingConfig
from dhbow.data.collection import Collection
from dhbow.encoders.aggregation import Aggregation
from dhbow.encoders.word_counts import WordHistograms, count_words
from dhbow.errors import InputError
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.persistence.consistency import check_equal, check_float_array
from dhbow.utils.validation import check_choice, check_integer, check_positive

type TableSize = int | Literal["sqrt", "log2"]
type Routing = Literal["auto", "kmeans", "nearest"]

MAX_BRANCHING = 1024
MAX_BEAM = 256

# One worker holds all of a tree's training rows, as 16-bit values. `max_rows="auto"` limits their size.
_MAX_TRAINING_VALUES = 2**28
_MIN_ROWS_PER_WORD = 4

_DEFAULT_REGULARIZATION = {"kmeans": 0.05, "nearest": 0.002, "flat": 0.002}
_NAMED_TABLE_SIZES = {"sqrt": math.sqrt, "log2": math.log2}  # functions of n_dims
_MAX_TABLE_SIZE = 2**8
_MIN_QUANTIZATION_SCALE = 2.0**-100  # quantization does not stretch a vector of a smaller scale to the full range


def _count_tree_words(
    quantizers: list[TreeQuantizer], fragments: list[np.ndarray], region_indices: np.ndarray, n_regions: int
) -> SparseRows:
    level_sizes = [len(quantizer.tree) for quantizer in quantizers]
    return count_words(level_sizes, assign_tree_chain(quantizers, fragments), region_indices, n_regions)


def _check_tree_vectors(vectors: np.ndarray, scales: np.ndarray, name: str) -> None:
    """Check (n_vectors, n_dims) float or int8 `vectors`, and their (n_vectors,) `scales`."""
    check_float_array(scales, f"The scale array of a tree's {name}", (None,))
    if vectors.dtype != np.int8:
        check_float_array(vectors, f"The array of a tree's {name}", (None, None))
        return
    # Quantization gives every vector the same largest magnitude, which reveals a missing bit plane.
    magnitudes = np.maximum(vectors.max(axis=1).astype(int), -vectors.min(axis=1).astype(int))
    distinct_magnitudes = np.unique(magnitudes[(magnitudes > 0) & (scales > _MIN_QUANTIZATION_SCALE)])
    if len(distinct_magnitudes) > 1:
        raise InputError(
            f"A tree's {name} are not quantized to one range: their largest magnitudes vary from "
            f"{distinct_magnitudes[0]} to {distinct_magnitudes[-1]}."
        )


def _check_tree_values(tree: Tree) -> None:
    """Check that a tree's values are valid. Its constructor has checked their shapes."""
    check_positive(tree.input_scale, "Tree.input_scale")
    check_float_array(tree.center, "Tree.center", (None,))
    check_float_array(tree.biases, "Tree.biases", (None,))
    _check_tree_vectors(tree.weights, tree.scales, "weights")
    _check_tree_vectors(tree.centroid_deltas, tree.delta_scales, "centroid deltas")


class TreeHistograms(WordHistograms):
    """Base class of the histogram encoders with a tree at each level."""

    branching: int | None
    beam: int = 1
    trees_: list[Tree]

    @abstractmethod
    def _fit_tree(self, training_data: TrainingData, n_words: int, seed: int, stage: str) -> Tree: ...

    def _check_assignment_params(self, level_sizes: list[int]) -> None:
        check_integer(self.beam, "beam", maximum=MAX_BEAM)

    def _resolve_branching(self) -> int:
        return check_integer(self.branching, "branching", minimum=2, maximum=MAX_BRANCHING)

    def _resolve_max_rows(self, n_words: int, n_dims: int) -> int | None:
        max_rows = super()._resolve_max_rows(n_words, n_dims)
        if max_rows is None or self.max_rows != "auto":
            return max_rows
        return min(max_rows, max(_MAX_TRAINING_VALUES // n_dims, _MIN_ROWS_PER_WORD * n_words))

    def fit_collection(self, clips: Collection) -> None:
        def fit_level(residuals: TrainingData, n_words: int, seed: int, stage: str, _codes_out: object) -> Tree:
            return self._fit_tree(residuals, n_words, seed, stage)

        self.trees_ = self._fit_chain(clips, fit_level, lambda tree: TreeQuantizer(tree, int(self.beam)))

    @property
    def codebooks_(self) -> list[np.ndarray]:
        """Read-only (n_words, n_dims) words of each level."""
        return [tree.words for tree in self.trees_]

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        level_sizes = list(map(len, self.trees_))
        self._check_assignment_params(level_sizes)
        for tree in self.trees_:
            check_equal(self, "the width of a tree", len(tree.center), self.width_)
        count_rows = partial(_count_tree_words, [TreeQuantizer(tree, self.beam) for tree in self.trees_])
        return [self._make_histogram_aggregation(level_sizes, count_rows, accepts_fragments=True)]

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        check_equal(self, "the sizes of trees_", list(map(len, self.trees_)), self.get_level_sizes())
        for tree in self.trees_:
            check_equal(self, "the type of a tree", type(tree), Tree)
            _check_tree_values(tree)


class SoftmaxHistograms(TreeHistograms):
    """Base class of the encoders whose tree nodes are quantized softmax classifiers."""

    table_size: TableSize
    routing: Routing
    regularization: float | None

    def _resolve_regularization(self, training_mode: str) -> float:
        if self.regularization is None:
            return _DEFAULT_REGULARIZATION[training_mode]
        return check_positive(self.regularization, "regularization")

    def _resolve_max_quantized_value(self, n_dims: int) -> int:
        """Return L of the Fast-BoW paper, Eq. 5, for which `table_size` is 2L + 1."""
        if isinstance(self.table_size, str):
            check_choice(self.table_size, "table_size", _NAMED_TABLE_SIZES)
            named_size = _NAMED_TABLE_SIZES[self.table_size](n_dims)
            return min(max(round((named_size - 1) / 2), 1), INT8_MAX)
        table_size = check_integer(self.table_size, "table_size", minimum=3, maximum=_MAX_TABLE_SIZE)
        return (table_size - 1) // 2

    def _resolve_routing(self) -> str:
        check_choice(self.routing, "routing", ("auto", "kmeans", "nearest"))
        if self.routing != "auto":
            return self.routing
        is_paper_configuration = self.branching == 2 and self.beam == 1
        return "kmeans" if is_paper_configuration else "nearest"

    def _fit_tree(self, training_data: TrainingData, n_words: int, seed: int, stage: str) -> Tree:
        routing = self._resolve_routing()
        config = TreeTrainingConfig(
            self._resolve_branching(),
            self._resolve_max_quantized_value(training_data.n_dims),
            self._resolve_regularization(routing),
            routing == "nearest",
        )
        return config.train(training_data, n_words, seed, stage)
