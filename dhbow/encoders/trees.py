"""The encoders whose codebooks are trees: Tree-BoW, Fast-BoW, and HBoW over Fast-BoW's trees."""

from functools import partial
from typing import Literal

import numpy as np

from dhbow.codebooks.flat import Codebook
from dhbow.codebooks.kmeans.estimator import KMeans
from dhbow.codebooks.training_data import TrainingData
from dhbow.codebooks.tree.flat_softmax import train_flat_softmax
from dhbow.codebooks.tree.model import Tree
from dhbow.codebooks.tree.training import TreeTrainingConfig
from dhbow.encoders.aggregation import Aggregation
from dhbow.encoders.codebook_fitting import fit_codebook
from dhbow.encoders.normalization import HistogramNormalization
from dhbow.encoders.tree_base import Routing, SoftmaxHistograms, TableSize, TreeHistograms
from dhbow.encoders.word_counts import compute_level_sizes
from dhbow.errors import InputError
from dhbow.kernels.encoding.csr import SparseRows
from dhbow.persistence.checkpoints import run_checkpointed
from dhbow.utils.arrays import as_readonly_floats
from dhbow.utils.typing import MaxRows, RandomStateLike
from dhbow.utils.validation import check_choice


def _sum_probabilities(tree: Tree, rows: np.ndarray, region_indices: np.ndarray, n_regions: int) -> SparseRows:
    return SparseRows.from_matrix(tree.sum_probabilities(as_readonly_floats(rows), region_indices, n_regions))


class TreeBoW(TreeHistograms):
    """Encode clips as bags of words, with a tree built by hierarchical k-means.

    A descriptor descends to the nearest centroid at each node, and the leaf that it reaches is its word. This is the
    baseline of the Fast-BoW paper.

    Parameters
    ----------
    n_words : int, default=1024
        Number of words, which need not be a power of `branching`. Each branch receives words in proportion to the
        number and standard deviation of its descriptors, so leaves lie at different depths.
    branching : int, default=2
        Number of branches per node, from 2 to 1024. Above 2, a node whose branches are all leaves may have up to twice
        as many.
    normalization : {"intra", "sub-ssr-l2", "ssr-l2", "l2"} or None, default="l2"
        Normalization of the counts, as in `HBoW`.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    sparse_output : bool, default=False
        Whether to return and store vectors in CSR format.
    sample_fraction : float, default=1.0
        Fraction of the descriptors that is sampled to fit a tree.
    max_rows : int, "auto" or None, default="auto"
        Maximum size of the sample. "auto" is 1024 descriptors per word, reduced to ``2**28`` values if that leaves at
        least 4 descriptors per word. None sets no limit.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and training. Pass an int for reproducible results.

    Attributes
    ----------
    trees_ : list of one Tree
        The fitted tree.
    codebooks_ : list of one ndarray of shape (n_words, n_dims)
        Read-only words. Each is the mean of its leaf's training descriptors.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    FastBoW : The same tree, with a quantized softmax classifier at each node.
    BoW : Exact assignment.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import TreeBoW
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> TreeBoW(n_words=10, random_state=0).fit_transform(clips).shape
    (3, 10)
    """

    def __init__(
        self,
        n_words: int = 1024,
        *,
        branching: int = 2,
        normalization: HistogramNormalization = "l2",
        pyramid: bool = False,
        sparse_output: bool = False,
        sample_fraction: float = 1.0,
        max_rows: MaxRows = "auto",
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.branching = branching
        self.normalization = normalization
        self.pyramid = pyramid
        self.sparse_output = sparse_output
        self.sample_fraction = sample_fraction
        self.max_rows = max_rows
        self.random_state = random_state

    def _fit_tree(self, training_data: TrainingData, n_words: int, seed: int, stage: str) -> Tree:
        return TreeTrainingConfig(self._resolve_branching()).train(training_data, n_words, seed, stage)


class FastBoW(SoftmaxHistograms):
    """Encode clips as bags of words, with a tree of quantized softmax classifiers (Fast-BoW).

    The default is the binary tree of the Fast-BoW paper, section 2.3, which is the fastest. Larger `branching` and
    `beam` trade speed for closer agreement with the exact assignment of `BoW`.

    Parameters
    ----------
    n_words : int, default=1024
        Number of words, which need not be a power of `branching`.
    branching : int or None, default=2
        Number of branches per node, as in `TreeBoW`. None selects the flat form: one softmax over all words.
    beam : int, default=1
        Number of paths, at most 256, that a descriptor follows. The nearest of the words that they reach is counted.
        It may be changed after `fit`, and does not apply to soft assignment.
    table_size : int or {"sqrt", "log2"}, default=255
        Number of values that a quantized weight can take, the paper's 2L + 1 (Eq. 5), from 3 to 256. An even number is
        rounded down. "sqrt" and "log2" are those functions of n_dims, as in the paper. This parameter determines the
        size of the model, and does not affect its speed.
    routing : {"auto", "kmeans", "nearest"}, default="auto"
        Branch that a node learns to predict. "kmeans" is the branch to which k-means assigned the descriptor, as in the
        paper. "nearest" is the branch that contains its nearest word. "auto" is "kmeans" for ``branching=2`` with
        ``beam=1``, and otherwise "nearest". It does not apply to the flat form.
    regularization : float, default=None
        The λ of Eq. 4 times the node's number of branches, for descriptors whose variances sum to 1. The default is
        0.05 for "kmeans" routing, and 0.002 for "nearest" routing and for the flat form.
    assignment : {"hard", "soft"}, default="hard"
        "soft" adds each descriptor's word probabilities (Eq. 3) instead of a count of 1. It requires the flat form.
    normalization : {"intra", "sub-ssr-l2", "ssr-l2", "l2"} or None, default="l2"
        Normalization of the counts, as in `HBoW`.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    sparse_output : bool, default=False
        Whether to return and store vectors in CSR format.
    sample_fraction : float, default=1.0
        Fraction of the descriptors that is sampled to fit a tree.
    max_rows : int, "auto" or None, default="auto"
        Maximum size of the sample. "auto" is 1024 descriptors per word, reduced to ``2**28`` values if that leaves at
        least 4 descriptors per word. None sets no limit.
    kmeans : KMeans, default=None
        Template for the estimator that labels the flat form's training descriptors. Its `n_clusters` and
        `random_state` are overridden. It must be None for a tree.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and training. Pass an int for reproducible results.

    Attributes
    ----------
    trees_ : list of one Tree
        The fitted tree, with integer `weights`, and floating-point `scales` and `biases`.
    codebooks_ : list of one ndarray of shape (n_words, n_dims)
        Read-only words. Each is the mean of its training descriptors, quantized with the same `table_size`.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    TreeBoW : The same tree, without softmax classifiers.
    FastHBoW : Adds histograms of the residuals.

    References
    ----------
    .. [1] D. Singh, A. Bhure, S. Mamtani and C. K. Mohan, "Fast-BoW: Scaling Bag-of-Visual-Words Generation", 2018.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import FastBoW
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> FastBoW(n_words=10, random_state=0).fit_transform(clips).shape
    (3, 10)
    """

    def __init__(
        self,
        n_words: int = 1024,
        *,
        branching: int | None = 2,
        beam: int = 1,
        table_size: TableSize = 255,
        routing: Routing = "auto",
        regularization: float | None = None,
        assignment: Literal["hard", "soft"] = "hard",
        normalization: HistogramNormalization = "l2",
        pyramid: bool = False,
        sparse_output: bool = False,
        sample_fraction: float = 1.0,
        max_rows: MaxRows = "auto",
        kmeans: KMeans | None = None,
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.branching = branching
        self.beam = beam
        self.table_size = table_size
        self.routing = routing
        self.regularization = regularization
        self.assignment = assignment
        self.normalization = normalization
        self.pyramid = pyramid
        self.sparse_output = sparse_output
        self.sample_fraction = sample_fraction
        self.max_rows = max_rows
        self.kmeans = kmeans
        self.random_state = random_state

    def _find_inapplicable_params(self) -> dict[str, str]:
        if self.branching is not None:
            return {"kmeans": f"only the flat form uses it, and `branching={self.branching}` selects a tree"}
        reasons = {"routing": "the flat form has no branches"}
        if self.assignment == "soft":
            reasons["beam"] = "`assignment='soft'` scores every word"
        return reasons

    def _check_assignment_params(self, level_sizes: list[int]) -> None:
        super()._check_assignment_params(level_sizes)
        check_choice(self.assignment, "assignment", ("hard", "soft"))
        if self.assignment == "soft" and self.branching is not None:
            raise InputError(
                f"`assignment='soft'` requires every word's probability, but `branching={self.branching}` selects a "
                "tree. Use the flat form: set `branching` to None, or to 0 in `make_model` and on the command line."
            )

    def _fit_tree(self, training_data: TrainingData, n_words: int, seed: int, stage: str) -> Tree:
        if self.branching is not None:
            return super()._fit_tree(training_data, n_words, seed, stage)
        max_quantized_value = self._resolve_max_quantized_value(training_data.n_dims)
        regularization = self._resolve_regularization("flat")
        codebook = Codebook(run_checkpointed(partial(fit_codebook, self.kmeans, training_data, n_words, seed, stage)))
        return train_flat_softmax(training_data, codebook, max_quantized_value, regularization, seed, stage)

    def make_aggregations(self, n_rows: int) -> list[Aggregation]:
        count_aggregations = super().make_aggregations(n_rows)  # also validates the parameters and the tree
        if self.assignment == "hard":
            return count_aggregations
        tree = self.trees_[0]
        if len(tree.fanouts) > 1 or tree.is_binary:
            raise InputError("`assignment='soft'` requires the flat form, but this encoder was fitted as a tree.")
        return [self._make_histogram_aggregation([len(tree)], partial(_sum_probabilities, tree))]


class FastHBoW(SoftmaxHistograms):
    """Encode clips as hierarchical bags of words, with a `FastBoW` tree at each level.

    Each level is fitted on the actual residuals of the previous trees, so it also compensates for their routing errors.
    This combination is in neither paper.

    Parameters
    ----------
    n_words : int, default=1000
        Number of words at the first level.
    n_levels : int, default=7
        Number of levels, at most 256.
    rho : float, default=1.0
        Ratio of each level's number of words to the previous level's, from 1/16 to 8.
    branching : int, default=32
        Number of branches per node, from 2 to 1024. There is no flat form.
    beam : int, default=1
        Number of paths that a descriptor follows, as in `FastBoW`. Later levels are fitted on the residuals of this
        search, so call `fit` again after changing it.
    table_size : int or {"sqrt", "log2"}, default=255
        Number of values that a quantized weight can take, as in `FastBoW`.
    routing : {"auto", "kmeans", "nearest"}, default="auto"
        Branch that a node learns to predict, as in `FastBoW`.
    regularization : float, default=None
        Regularization of each node's softmax, as in `FastBoW`.
    normalization : {"intra", "sub-ssr-l2", "ssr-l2", "l2"} or None, default="intra"
        Normalization of the counts, as in `HBoW`.
    pyramid : bool, default=False
        Whether to concatenate the vectors of six spatio-temporal cells. Requires descriptor positions.
    sparse_output : bool, default=False
        Whether to return and store vectors in CSR format.
    sample_fraction : float, default=1/3
        Fraction of the descriptors that is sampled to fit a tree.
    max_rows : int, "auto" or None, default="auto"
        Maximum size of the sample. "auto" is 1024 descriptors per word, reduced to ``2**28`` values if that leaves at
        least 4 descriptors per word. None sets no limit.
    random_state : int, RandomState, Generator or None, default=None
        Seed for sampling and training. Pass an int for reproducible results.

    Attributes
    ----------
    trees_ : list of Tree
        The fitted tree of each level.
    codebooks_ : list of ndarray of shape (n_level_words, n_dims)
        Read-only words of each level.
    width_ : int
        Descriptor dimensionality seen during `fit`.
    origin_ : dict or None
        Extractor and parameters that produced the training descriptors.
    training_labels_ : list
        Distinct labels of the training clips.

    See Also
    --------
    HBoW : Exact assignment.
    FastBoW : A single level.

    Examples
    --------
    >>> import numpy as np
    >>> from dhbow import FastHBoW
    >>> clips = np.random.default_rng(0).random((3, 50, 8))
    >>> FastHBoW(n_words=10, n_levels=2, random_state=0).fit_transform(clips).shape
    (3, 20)
    """

    def __init__(
        self,
        n_words: int = 1000,
        n_levels: int = 7,
        *,
        rho: float = 1.0,
        branching: int = 32,
        beam: int = 1,
        table_size: TableSize = 255,
        routing: Routing = "auto",
        regularization: float | None = None,
        normalization: HistogramNormalization = "intra",
        pyramid: bool = False,
        sparse_output: bool = False,
        sample_fraction: float = 1 / 3,
        max_rows: MaxRows = "auto",
        random_state: RandomStateLike = None,
    ) -> None:
        self.n_words = n_words
        self.n_levels = n_levels
        self.rho = rho
        self.branching = branching
        self.beam = beam
        self.table_size = table_size
        self.routing = routing
        self.regularization = regularization
        self.normalization = normalization
        self.pyramid = pyramid
        self.sparse_output = sparse_output
        self.sample_fraction = sample_fraction
        self.max_rows = max_rows
        self.random_state = random_state

    def get_level_sizes(self) -> list[int]:
        return compute_level_sizes(self.n_words, self.n_levels, self.rho)
