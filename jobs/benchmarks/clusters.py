"""Benchmark jobs on local Dask clusters, using a synthetic store from scale.py."""

import os
import re
from functools import partial

import numpy as np
from harness import (
    HBOW_LEVEL_SIZES,
    HBOW_N_WORDS,
    BenchmarkContext,
    compute_quantization_error,
    make_temporary_directory,
    measure_min_seconds,
    print_header,
    print_row,
    run_python,
    take_leading_clips,
    time_call,
)
from reference_libraries import FAISS_MAX_ROWS_PER_WORD, count_words_faiss, fit_codebooks_faiss, make_liblinear_svm

import dhbow
from dhbow.codebooks.search_index import ExactSearchIndex

WORKER_COUNTS = (1, 2)
MAX_ENCODED_ROWS = 5_000_000
N_KERNEL_ROWS = 2**18
N_KERNEL_BLOCKS = 16
N_WARM_UP_CLIPS = 300
REFERENCE_BATCH_CLIPS = 128
N_HELD_OUT_ROWS = 50_000


def measure_kernel_seconds_per_row(context: BenchmarkContext) -> float:
    """Return the time per row of HBoW's search kernel alone, on one core."""
    search_index = ExactSearchIndex(context.hbow.codebooks_)
    rows = context.make_rows(context.test_clips, N_KERNEL_ROWS)
    blocks = np.array_split(rows, N_KERNEL_BLOCKS)
    seconds = measure_min_seconds(lambda: [search_index.search(block) for block in blocks], n_runs=4)
    return seconds / len(rows)


def benchmark_worker_scaling(context: BenchmarkContext) -> None:
    """Measure store-to-store HBoW encoding on one and two workers, relative to the search kernel alone."""
    encoder = context.hbow
    clips = take_leading_clips(context.clips, MAX_ENCODED_ROWS)
    kernel_seconds_per_row = measure_kernel_seconds_per_row(context)
    print(
        f"HBoW encoding of {clips.n_rows} rows from Zarr to Zarr. "
        f"The kernel alone takes {1e6 * kernel_seconds_per_row:.2f} µs per row.\n"
    )
    print_header("workers", "seconds", "fraction of the kernel's throughput per core", "speedup over one worker")
    durations = {}
    for n_workers in WORKER_COUNTS:
        with dhbow.cluster(n_workers), make_temporary_directory() as directory:
            encoder.transform(clips[:N_WARM_UP_CLIPS])
            encode_store = partial(encoder.transform_to, clips, directory / "out", overwrite=True)
            seconds = measure_min_seconds(encode_store, n_runs=2)
        durations[n_workers] = seconds
        ideal_seconds = kernel_seconds_per_row * clips.n_rows / n_workers
        print_row(n_workers, f"{seconds:.1f}", f"{ideal_seconds / seconds:.0%}", f"{durations[1] / seconds:.2f}")


def run_reference_job(clips: dhbow.Collection, train_mask: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Train and test with faiss, NumPy and liblinear on dhbow's reader. Return the codebooks and the accuracy."""
    train_clips = clips[train_mask]
    codebooks = fit_codebooks_faiss(train_clips, HBOW_LEVEL_SIZES)
    count_batches = []
    for start in range(0, len(clips), REFERENCE_BATCH_CLIPS):
        batch = clips[start : start + REFERENCE_BATCH_CLIPS]
        count_batches.append(count_words_faiss(batch.get_rows().read(), batch.sizes, codebooks))
    vectors = dhbow.normalize_counts(np.vstack(count_batches), HBOW_LEVEL_SIZES, "intra")
    svm = make_liblinear_svm().fit(vectors[train_mask], train_clips.labels)
    accuracy = svm.score(vectors[~train_mask], clips.labels[~train_mask])
    return codebooks, accuracy


def measure_evaluate_command(store_path: str, options: list[str]) -> tuple[float, str]:
    """Return the seconds of `dhbow evaluate` from process start to exit, and the score that it prints."""
    with make_temporary_directory() as directory:
        arguments = ["evaluate", store_path, "--out", directory, "--no-pyramid", *options]
        seconds, stdout = time_call(partial(run_python, "-m", "dhbow", *arguments))
    return seconds, re.findall(r"[\d.]+%", stdout)[0]


def benchmark_end_to_end(context: BenchmarkContext) -> None:
    """Compare `dhbow evaluate` with a reference job whose time, unlike the command's, excludes imports.

    The runs on a cluster use as many workers as the suite has threads.
    """
    clips = context.clips
    train_mask = clips.splits == "train"
    held_out_rows = context.make_rows(clips[~train_mask], N_HELD_OUT_ROWS)
    worker_options = ["--workers", os.environ["DASK_NUM_WORKERS"]]

    reference_seconds, (reference_codebooks, accuracy) = time_call(partial(run_reference_job, clips, train_mask))
    reference_error = compute_quantization_error(held_out_rows, reference_codebooks)
    print(f"The reference job takes {reference_seconds:.0f} s and scores {accuracy:.1%}.\n")
    print_header("`dhbow evaluate`", "held-out quantization error", "seconds", "speedup over the reference", "score")
    for max_rows in ("auto", FAISS_MAX_ROWS_PER_WORD * HBOW_N_WORDS):
        sampling_options = [] if max_rows == "auto" else ["--max-rows", str(max_rows)]
        all_options = (sampling_options, worker_options + sampling_options)
        selected_options = [options for options in all_options if re.search(context.case_pattern, " ".join(options))]
        if not selected_options:
            continue
        # The command does not report its quantization error, so fit the same codebooks in this process.
        encoder = dhbow.HBoW(max_rows=max_rows, random_state=0).fit(clips[train_mask])
        relative_error = compute_quantization_error(held_out_rows, encoder.codebooks_) / reference_error - 1
        for options in selected_options:
            seconds, score = measure_evaluate_command(context.store_path, options)
            speedup = reference_seconds / seconds
            print_row(" ".join(options), f"{relative_error:+.1%}", f"{seconds:.1f}", f"{speedup:.1f}", score)
