"""Training of a chain of residual codebooks (HBoW paper, Sections 2.2 and 2.3).

The first codebook C is trained on descriptors x_i. Codebook C^(l) is trained on the residuals V^(l), which are the
inputs of the previous level minus their words: v_i = x_i - c_k for the word k of x_i (Eq. 3). This is the offline
stage of the paper's Algorithm 1: step 2 at each level, with steps 4, 7 and 14 to produce the next level's input.

Residuals are never stored. Each row's word at each level, its *code*, is cached, and `TrainingData` subtracts the words
whenever it reads a block.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np

from dhbow.codebooks.row_cache import cache_rows, is_cached, partition_rows
from dhbow.codebooks.training_data import Quantizer, TrainingData, TrainingSubset
from dhbow.data.lazy_rows import LazyRows, should_run_in_process
from dhbow.kernels.core.distances import subtract_words
from dhbow.parallel.map_reduce import run_blocks
from dhbow.parallel.progress import open_progress_bar
from dhbow.persistence.checkpoints import run_checkpointed
from dhbow.utils.sampling import sample_indices

# The arguments are the residuals, the number of words, a seed, the name of the stage, and None or an (n_rows,) array.
# The function may write to that array the words that it assigned to rows, which then serve as their codes.
type LevelTrainer[Level] = Callable[[TrainingData, int, int, str, np.ndarray | None], Level]

_MISSING_CODE = -1

# A uniform sample reads every chunk of a store. A store with more values than this is sampled in
# _N_POOL_RANGES ranges of consecutive rows instead.
_MAX_UNIFORM_SAMPLING_VALUES = 2**32
_N_POOL_RANGES = 4096

# A larger pool is reduced to one level's sample, which the next levels reuse. That divides the memory by about three,
# and lets k-means supply the codes. Words overfit a sample with few rows per word, whose residuals are then too small,
# so such a sample is not reused.
_MAX_POOL_VALUES = 2**27
_MIN_REUSED_ROWS_PER_WORD = 512


def _sample_pool_indices(rows: LazyRows, pool_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `pool_size` ascending random indices of `rows`."""
    range_length = pool_size // _N_POOL_RANGES
    if len(rows) * rows.n_dims <= _MAX_UNIFORM_SAMPLING_VALUES or range_length < 2 or len(rows) < 2 * pool_size:
        return sample_indices(len(rows), pool_size, rng)
    n_ranges = -(-pool_size // range_length)
    range_starts = range_length * sample_indices(len(rows) // range_length, n_ranges, rng)
    return (range_starts[:, None] + np.arange(range_length)).ravel()[:pool_size]


def _complete_block_codes(codebooks: Sequence[Quantizer], block: TrainingSubset) -> np.ndarray:
    """Return a copy of the codes of `block` in which the missing ones have been assigned."""
    assert block.codes is not None
    rows = block.rows.read()
    codes = block.codes.copy()
    for level, codebook in enumerate(codebooks):
        missing = np.flatnonzero(codes[:, level] == _MISSING_CODE)
        codes[missing, level] = codebook.assign(rows if len(missing) == len(rows) else rows[missing])
        if level + 1 < len(codebooks):
            rows = subtract_words(rows, codebook.words, codes[:, level], in_place=level > 0)
    return codes


def _complete_codes(stage: str, codebooks: Sequence[Quantizer], rows: LazyRows, codes: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_codebooks) codes of `rows`, searching only where `codes` is _MISSING_CODE."""
    if codes.min() != _MISSING_CODE:
        return codes
    subset = TrainingSubset(rows, codes)
    blocks = [subset[row_slice] for row_slice in partition_rows(rows)]
    codebooks[-1].set_expected_row_count(int(np.count_nonzero(codes[:, -1] == _MISSING_CODE)))
    complete_block = partial(_complete_block_codes, tuple(codebooks))
    return np.concatenate(run_blocks(stage, complete_block, blocks, in_process=should_run_in_process(rows)))


log = logging.getLogger("dhbow")


class _RowPool:
    """The rows from which the levels draw their samples, with the codes that have been assigned so far."""

    def __init__(self, rows: LazyRows, level_sizes: Sequence[int], sample_fraction: float, caches: ExitStack) -> None:
        self._all_rows = rows.as_floats()
        self._level_sizes = level_sizes
        self._sample_fraction = sample_fraction
        self._caches = caches
        self._rows = self._all_rows[:0]
        self._code_dtype = np.int16 if max(level_sizes) <= 2**15 else np.int32
        self._codes = np.empty((0, len(level_sizes) - 1), self._code_dtype)  # a row for each of `_rows`
        self._is_one_sample = False  # whether `_rows` has been reduced to the sample of one level

    def draw_sample(self, n_words: int, max_rows: int | None, rng: np.random.Generator) -> np.ndarray:
        """Return the indices of a level's sample in the pool, which is first replaced if needed. Read no rows."""
        n_rows = len(self._all_rows)
        sample_size = max(round(self._sample_fraction * n_rows), n_words)
        pool_size = n_rows
        if max_rows is not None:
            sample_size = min(sample_size, max(max_rows, n_words))
            pool_size = min(pool_size, round(max(max_rows, n_words) / self._sample_fraction))

        if self._is_one_sample and sample_size <= len(self._rows):
            return sample_indices(len(self._rows), sample_size, rng)
        if pool_size != len(self._rows):
            self._replace_rows(self._all_rows[_sample_pool_indices(self._all_rows, pool_size, rng)])
        row_indices = sample_indices(pool_size, sample_size, rng)
        self._is_one_sample = (
            max_rows is not None
            and pool_size * self._rows.n_dims > _MAX_POOL_VALUES
            and sample_size >= _MIN_REUSED_ROWS_PER_WORD * n_words
        )
        if not self._is_one_sample:
            return row_indices
        self._replace_rows(self._rows[row_indices])
        return np.arange(sample_size)

    def _replace_rows(self, rows: LazyRows) -> None:
        self._caches.close()
        self._rows = rows
        self._codes = np.full((len(rows), self._codes.shape[1]), _MISSING_CODE, self._code_dtype)

    def allocate_level_codes(self, level: int, n_rows: int) -> np.ndarray | None:
        """Return missing codes for the training of `level` to fill, or None unless the next level reuses its sample."""
        is_reused = self._is_one_sample and level + 1 < len(self._level_sizes)
        return np.full(n_rows, _MISSING_CODE, self._code_dtype) if is_reused else None

    def set_level_codes(self, level: int, row_indices: np.ndarray, codes: np.ndarray) -> None:
        self._codes[row_indices, level] = codes

    @contextmanager
    def open_residuals(
        self, row_indices: np.ndarray, codebooks: Sequence[Quantizer], stage: str
    ) -> Iterator[TrainingData]:
        """Yield the residuals of the rows `row_indices` after `codebooks`, which are the previous levels."""
        level = len(codebooks)
        level_sizes = self._level_sizes
        # The pool size depends on the level size, so only levels of equal size are certain to reuse a complete pool.
        if level + 1 < len(level_sizes) and (self._is_one_sample or level_sizes[0] == level_sizes[-1]):
            self._rows = self._caches.enter_context(cache_rows(f"{stage}_pool", self._rows))
        sample = self._rows[row_indices]
        with nullcontext(sample) if is_cached(self._rows) else cache_rows(f"{stage}_rows", sample) as rows:
            codes = None
            if codebooks:
                codes = _complete_codes(f"{stage}_codes", codebooks, rows, self._codes[row_indices, :level])
                self._codes[row_indices, :level] = codes
            yield TrainingData(TrainingSubset(rows, codes), tuple(codebooks))


def train_residual_chain[Level](
    rows: LazyRows,
    level_sizes: Sequence[int],
    max_rows_per_level: Sequence[int | None],
    sample_fraction: float,
    seed: int,
    train_level: LevelTrainer[Level],
    make_quantizer: Callable[[Level], Quantizer],
) -> list[Level]:
    """Return the result of `train_level` for each level. Each result is a checkpoint.

    Each level is trained on a random `sample_fraction` of `rows`, up to its limit in `max_rows_per_level`. Levels draw
    their samples from a common pool of rows whose codes are cached, so no row is searched twice at one level, and the
    number of searches is linear in the number of levels. If the pool fits in memory, `rows` is read once.

    The first levels of a chain are identical to a shorter chain with the same seed.
    """
    levels: list[Level] = []
    codebooks: list[Quantizer] = []
    with open_progress_bar("levels", len(level_sizes)) as progress_bar, ExitStack() as caches:
        pool = _RowPool(rows, level_sizes, sample_fraction, caches)

        def read_and_train(index: int, row_indices: np.ndarray, level_seed: int) -> tuple[Level, np.ndarray | None]:
            stage = f"level_{index + 1}"
            codes = pool.allocate_level_codes(index, len(row_indices))
            with pool.open_residuals(row_indices, codebooks, stage) as residuals:
                return train_level(residuals, level_sizes[index], level_seed, stage, codes), codes

        for index, (n_words, max_rows) in enumerate(zip(level_sizes, max_rows_per_level, strict=True)):
            rng = np.random.default_rng([seed, index])
            row_indices = pool.draw_sample(n_words, max_rows, rng)
            level_seed = int(rng.integers(2**31))
            log.debug(
                "Level %d of %d: %d words, from %d descriptors", index + 1, len(level_sizes), n_words, len(row_indices)
            )
            # A search could give other codes than the training did, so they are part of the checkpoint.
            level, codes = run_checkpointed(partial(read_and_train, index, row_indices, level_seed))
            if codes is not None:
                pool.set_level_codes(index, row_indices, codes)
            levels.append(level)
            codebooks.append(make_quantizer(level))
            progress_bar.update()
    return levels
