"""Benchmark each descriptor extractor, from video files to a store."""

from functools import partial
from pathlib import Path

from harness import BenchmarkContext, make_temporary_directory, print_header, print_row, time_call

import dhbow
from dhbow.ingest.discovery import VIDEOS, find_files
from dhbow.utils.sampling import select_evenly

# Slower extractors process fewer videos.
VIDEO_COUNTS = {"dense": 30, "dinov2": 30, "dense+dinov2": 30, "stip": 20, "trajectories": 5}


def select_videos(video_directory: str, max_videos: int) -> list[Path]:
    """Return up to `max_videos` evenly spaced videos under `video_directory`."""
    video_paths = [path for path, _ in find_files(video_directory, VIDEOS)]
    return select_evenly(video_paths, max_videos)


def benchmark_extraction(context: BenchmarkContext) -> None:
    """Print the speed and the descriptor density of each extractor."""
    print_header("features", "seconds of video", "times real time", "descriptors per second of video")
    for features, max_videos in VIDEO_COUNTS.items():
        video_paths = select_videos(context.video_directory, max_videos)
        with make_temporary_directory() as directory:
            dhbow.extract(video_paths[0], directory / "warm-up", features=features)  # loads the kernels
            seconds, clips = time_call(partial(dhbow.extract, video_paths, directory / "store", features=features))
        video_seconds = clips.durations.sum()
        print_row(
            features, f"{video_seconds:.0f}", f"{video_seconds / seconds:.1f}", f"{clips.n_rows / video_seconds:.0f}"
        )
