"""Fits and applies an SVM on an encoder's vectors, in batches. Vectors that exceed memory are spilled to disk."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from numbers import Integral

import numpy as np
from scipy.sparse import issparse, vstack
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from dhbow.classifiers.block_solver import make_strided_blocks
from dhbow.classifiers.labels import LabelSets, get_trainable_mask
from dhbow.classifiers.svm import MAX_EXACT_CLIPS, LinearSVM, OneVsRestSVM
from dhbow.data.collection import Collection
from dhbow.data.hashing import make_cache_key
from dhbow.encoders.per_set import PerSet, estimate_clip_features, find_tunable_encoder
from dhbow.encoders.pipeline_utils import (
    EncoderLike,
    describe_model,
    list_random_states,
    split_encoder,
)
from dhbow.errors import InputError
from dhbow.filesystem.location import Location
from dhbow.filesystem.preflight import check_disk_space, check_memory
from dhbow.filesystem.zarr_arrays import ChunkedArray
from dhbow.models.set_weights import Groups, select_tuning_clips, tune_set_weights
from dhbow.parallel.pools import run_concurrently
from dhbow.persistence import checkpoints
from dhbow.utils.slicing import make_slices, partition_by_size
from dhbow.utils.typing import Vectors
from dhbow.utils.validation import check_positive

_VECTOR_DTYPE = np.dtype(np.float32)

_MAX_IN_MEMORY_BYTES = 150 * 2**20
# The exact solver cannot read from disk, so it justifies a higher limit. The block solver's result is the same from
# memory and from disk.
_EXACT_SOLVER_MEMORY_FACTOR = 3

_BATCH_OUTPUT_VALUES = 2**23
_BATCH_INPUT_VALUES = 2**29
_MAX_CONCURRENT_BATCHES = 3  # on a cluster, so that the last tasks of a batch overlap the first tasks of the next


def _has_svm(model: EncoderLike) -> bool:
    return isinstance(model, Pipeline) and isinstance(model[-1], OneVsRestSVM)


def check_c_applies(models: Iterable[EncoderLike], C: float | None) -> None:
    """Raise InputError if `C` is invalid, or if it is set although all `models` already have an SVM."""
    if C is None:
        return
    check_positive(C, "C")
    if all(map(_has_svm, models)):
        raise InputError(
            f"`C={C!r}` has no effect, because the Pipeline already ends with an SVM. Set C on that SVM instead, for "
            "example by passing it to make_model."
        )


def clone_encoder_and_svm(model: EncoderLike, C: float | None) -> tuple[EncoderLike, OneVsRestSVM]:
    """Return unfitted copies of a model's encoder, including its preprocessing, and of its SVM.

    A model without an SVM gets a LinearSVM with `C`, or with that class's default if `C` is None.
    """
    model = clone(model)
    if _has_svm(model):
        encoder = model[0] if len(model) == 2 else model[:-1]
        svm = model[-1]
    else:
        encoder = model
        svm = LinearSVM() if C is None else LinearSVM(C)
    split_encoder(encoder)  # raises InputError unless the remaining steps end with an encoder
    return encoder, svm


def make_job_key(encoder: EncoderLike, other_params: Sequence[object], *collections: Collection) -> str | None:
    """Return the key of a job's checkpoints, or None if checkpoints are disabled or the job is not reproducible."""
    is_seeded = all(isinstance(random_state, Integral) for random_state in list_random_states(encoder))
    if checkpoints.get_checkpoint_location() is None or not is_seeded:
        return None
    identities = [clips.identity for clips in collections]
    if None in identities:
        return None
    return make_cache_key(describe_model([encoder, *other_params]), identities)


def _estimate_vector_bytes(encoder: EncoderLike, clips: Collection) -> int:
    return _VECTOR_DTYPE.itemsize * estimate_clip_features(encoder, clips) * len(clips)


def _should_spill_to_disk(encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection) -> bool:
    max_bytes = _MAX_IN_MEMORY_BYTES
    if len(clips) <= MAX_EXACT_CLIPS:
        max_bytes *= _EXACT_SOLVER_MEMORY_FACTOR
    return isinstance(svm, LinearSVM) and _estimate_vector_bytes(encoder, clips) > max_bytes


def check_training_resources(encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection) -> int:
    """Return the estimated bytes of the training vectors. Raise an error if they exceed the free memory or disk."""
    n_bytes = _estimate_vector_bytes(encoder, clips)
    if _should_spill_to_disk(encoder, svm, clips):
        spill_directory = checkpoints.get_checkpoint_location() or Location.from_path(tempfile.gettempdir())
        check_disk_space(spill_directory, n_bytes)
    else:
        description = f"{len(clips):,} vectors of {estimate_clip_features(encoder, clips):,} values"
        check_memory(n_bytes, description, "use the linear SVM, fewer words, `pyramid=False` or `sparse_output=True`")
    return n_bytes


def _make_batch_slices(encoder: EncoderLike, clips: Collection) -> list[slice]:
    """Return slices of `clips` that are bounded in both input and output size, and independent of the cluster."""
    input_fractions = sum(set_clips.sizes * set_clips.width for set_clips in clips.split_sets()) / _BATCH_INPUT_VALUES
    output_fraction = estimate_clip_features(encoder, clips) / _BATCH_OUTPUT_VALUES
    return partition_by_size(np.maximum(input_fractions, output_fraction), 1)


def _map_batches[Value, Result](
    compute: Callable[[Collection], Value],
    clips: Collection,
    batch_slices: list[slice],
    consume: Callable[[slice, Value], Result],
) -> list[Result]:
    """Return `consume(batch_slice, compute(clips[batch_slice]))` for each batch, checkpointing `compute`."""
    # Checkpoints are numbered in order, so their names are reserved before the batches run concurrently.
    has_checkpoints = len(batch_slices) > 1
    checkpoint_names = [checkpoints.take_checkpoint_name() if has_checkpoints else None for _ in batch_slices]

    def run_batch(index: int) -> Result:
        batch_slice = batch_slices[index]
        value = checkpoints.run_named_checkpoint(checkpoint_names[index], partial(compute, clips[batch_slice]))
        return consume(batch_slice, value)

    return run_concurrently(run_batch, range(len(batch_slices)), _MAX_CONCURRENT_BATCHES, "clips")


def _encode_in_memory(encoder: EncoderLike, clips: Collection) -> Vectors:
    batch_slices = _make_batch_slices(encoder, clips)
    if len(batch_slices) == 1:
        return encoder.transform(clips)
    # Dense batches are copied here as they finish, so that the vectors are never in memory twice. If the output is
    # sparse, the array's pages are never touched and use no memory.
    vectors = np.empty((len(clips), estimate_clip_features(encoder, clips)), _VECTOR_DTYPE)

    def store_batch(batch_slice: slice, batch: Vectors) -> Vectors | None:
        """Copy `batch` into `vectors`, or return it if it is sparse or a custom encoder's size was not estimated."""
        if issparse(batch) or batch.shape[1] != vectors.shape[1]:
            return batch
        vectors[batch_slice] = batch
        return None

    results = _map_batches(encoder.transform, clips, batch_slices, store_batch)
    batches = [batch for batch in results if batch is not None]
    if not batches:
        return vectors
    return vstack(batches, "csr") if issparse(batches[0]) else np.concatenate(batches)


@contextmanager
def _open_spill_directory() -> Iterator[Location]:
    """Yield a directory for vectors. In a resumable job it survives a failure, so that a retry can reuse them."""
    checkpoint_name = checkpoints.take_checkpoint_name()
    checkpoint_directory = checkpoints.get_checkpoint_location()
    if checkpoint_name and checkpoint_directory:
        directory = checkpoint_directory / f"{checkpoint_name}.blocks"
        yield directory
        directory.remove_files(directory.list_files())
        directory.remove_if_empty()
    else:
        with tempfile.TemporaryDirectory(prefix="dhbow-") as path:
            yield Location.from_path(path)


def _write_blocks(encoder: EncoderLike, clips: Collection, blocks: list[ChunkedArray], block_slice: slice) -> None:
    """Encode and write those blocks in `block_slice` that are absent or corrupt. Clip i is in block i % len(blocks)."""
    # `verify_chunk` returns an error message, or None for a valid chunk.
    pending_indices = [index for index in range(block_slice.start, block_slice.stop) if blocks[index].verify_chunk(0)]
    if not pending_indices:
        return
    block_indices = np.arange(len(clips)) % len(blocks)
    is_pending = np.isin(block_indices, pending_indices)
    vectors = encoder.transform(clips[is_pending])
    for index in pending_indices:
        if len(pending_indices) == 1:
            block_vectors = vectors  # avoids a copy
        else:
            block_vectors = vectors[np.flatnonzero(block_indices[is_pending] == index)]
        blocks[index].write_chunk(
            0, block_vectors if isinstance(block_vectors, np.ndarray) else block_vectors.toarray()
        )


def _fit_from_disk(encoder: EncoderLike, svm: LinearSVM, clips: Collection) -> None:
    _, final_encoder = split_encoder(encoder)
    n_features = final_encoder.n_features_out
    block_sizes = [len(clips.sizes[clip_slice]) for clip_slice in make_strided_blocks(len(clips), n_features)]
    with _open_spill_directory() as directory:
        blocks = [
            ChunkedArray(directory / str(index), (block_size, n_features), _VECTOR_DTYPE, block_size)
            for index, block_size in enumerate(block_sizes)
        ]
        # A block's clips are scattered over the entire store, so each pass over the store encodes several blocks.
        blocks_per_pass = max(_BATCH_OUTPUT_VALUES // (block_sizes[0] * n_features), 1)
        block_slices = make_slices(len(blocks), blocks_per_pass)
        run_concurrently(partial(_write_blocks, encoder, clips, blocks), block_slices, _MAX_CONCURRENT_BATCHES, "clips")
        svm.fit_blocks([partial(block.map_verified_chunk, 0) for block in blocks], clips.label_sets, n_features)


def _tune_on_sample(
    encoder: PerSet, encode_clips: Callable[[np.ndarray], Vectors], label_sets: LabelSets, groups: Groups
) -> np.ndarray:
    """Apply `tune_set_weights` to a sample of the clips, whose vectors `encode_clips` returns given their indices."""
    indices = select_tuning_clips(label_sets)
    sample_labels = [label_sets[index] for index in indices]
    return tune_set_weights(encoder, encode_clips(indices), sample_labels, [groups[index] for index in indices])


def fit_classifier(encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection, groups: Groups | None = None) -> None:
    """Fit `svm` on the fitted `encoder`'s vectors, excluding empty clips.

    First select the weights of the encoder's descriptor sets, if it has several. `groups` replace those of `clips`.
    """
    is_trainable = get_trainable_mask(clips.sizes > 0, clips.label_sets)
    clips = clips[is_trainable]
    groups = clips.groups.tolist() if groups is None else list(compress(groups, is_trainable))
    tunable_encoder = find_tunable_encoder(encoder)
    if isinstance(svm, LinearSVM) and _should_spill_to_disk(encoder, svm, clips):
        if tunable_encoder:
            _tune_on_sample(
                tunable_encoder, lambda indices: _encode_in_memory(encoder, clips[indices]), clips.label_sets, groups
            )
        _fit_from_disk(encoder, svm, clips)
        return
    vectors = _encode_in_memory(encoder, clips)
    if tunable_encoder:
        factors = _tune_on_sample(tunable_encoder, vectors.__getitem__, clips.label_sets, groups)
        if isinstance(vectors, np.ndarray):
            vectors *= factors
        else:
            vectors.data *= factors[vectors.indices]
    svm.fit(vectors, clips.label_sets)


def compute_class_scores(encoder: EncoderLike, svm: OneVsRestSVM, clips: Collection) -> np.ndarray:
    """Return the (n_clips, n_classes) scores, without holding all vectors in memory."""

    def score_batch(batch: Collection) -> np.ndarray:
        return svm.class_scores(encoder.transform(batch))

    batch_scores = _map_batches(score_batch, clips, _make_batch_slices(encoder, clips), lambda _, scores: scores)
    return np.concatenate(batch_scores)
