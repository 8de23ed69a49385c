"""Define the cases for each extractor and for the commands that take a video, on looped copies of a real one."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from extraction import select_videos
from harness import BenchmarkContext, Workload, make_command_workload
from video_fixtures import FRAME_SIZE, FULL_HD_FRAME_SIZE, decode_video, repeat_video, transcode_video

import dhbow
from dhbow.features.origins import make_extractor
from dhbow.parallel.scheduler import get_thread_count
from matrix import lower_bounds
from matrix.cases import Case, MatrixInput


class VideoSpec(NamedTuple):
    """Describe a video input and the cases that run on it."""

    frame_size: tuple[int, int]
    seconds: float
    extractor_names: tuple[str, ...]
    command_names: tuple[str, ...]


VIDEO_SPECS = {
    "40 s of 1080p": VideoSpec(FULL_HD_FRAME_SIZE, 40, ("dense", "stip", "trajectories"), ("predict", "detect")),
    "an hour of video": VideoSpec(FRAME_SIZE, 3600, ("dense",), ("detect",)),
}
N_LOOPED_FRAMES = 100  # 4 s
N_TRAINING_VIDEOS = 6


class VideoInput(MatrixInput):
    """Provide a fraction of one of VIDEO_SPECS and models to apply to it, each created on first use."""

    def __init__(self, name: str, context: BenchmarkContext, fraction: float, directory: Path) -> None:
        super().__init__(name, context, directory)
        self.frame_size = VIDEO_SPECS[name].frame_size
        self.seconds = fraction * VIDEO_SPECS[name].seconds

    @cached_property
    def _source_paths(self) -> list[Path]:
        """Return the real videos that the input and the models are made from."""
        return select_videos(self.context.video_directory, N_TRAINING_VIDEOS)

    @cached_property
    def video_path(self) -> Path:
        """Return the path of a video that loops the first N_LOOPED_FRAMES frames of a real one."""
        self.directory.mkdir(exist_ok=True)
        excerpt_path = transcode_video(
            self._source_paths[0],
            self.directory / "excerpt.mp4",
            frame_size=self.frame_size,
            max_frames=N_LOOPED_FRAMES,
        )
        return repeat_video(excerpt_path, self.directory / "video.mp4", self.seconds)

    @cached_property
    def model_paths(self) -> dict[str, Path]:
        """Return the paths of default models for "predict" and "detect", trained on arbitrary labels."""
        source_clips = dhbow.extract(self._source_paths, self.directory / "sources")
        clip_indices = range(len(source_clips))
        annotate_clips = partial(
            dhbow.Collection.from_arrays,
            source_clips,
            origin=source_clips.origin,
            positions=[source_clips.positions(index) for index in clip_indices],
            durations=source_clips.durations,
        )
        training_sets = {
            "predict": annotate_clips(labels=[index % 2 for index in clip_indices]),
            "detect": annotate_clips(spans=[[(0, seconds / 2, "first half")] for seconds in source_clips.durations]),
        }
        model_paths = {}
        for command_name, clips in training_sets.items():
            model = dhbow.train(clips, dhbow.make_model(clips))
            model_paths[command_name] = self.directory / command_name
            dhbow.save_model(model, model_paths[command_name])
        return model_paths


def prepare_extraction(extractor_name: str, case_input: VideoInput) -> Workload:
    """Prepare `extract`."""
    return partial(dhbow.extract, case_input.video_path, case_input.output_directory / "store", features=extractor_name)


def prepare_extraction_bound(extractor_name: str, case_input: VideoInput) -> Workload:
    """Prepare the lower bound: decoding on every core, then the extractor on an equal number of frames per core."""
    extractor = make_extractor(extractor_name, {})
    n_threads = get_thread_count()
    frames_per_thread = round(case_input.seconds * extractor.rate / n_threads)
    decoded_frames = list(islice(extractor.open_video(case_input.video_path), frames_per_thread))

    def describe_frames(_thread_index: int) -> None:
        """Run the extractor on the decoded frames and discard its output."""
        for _ in extractor.describe(decoded_frames):
            pass

    return lower_bounds.concatenate_workloads(
        partial(decode_video, case_input.video_path),
        partial(lower_bounds.run_on_threads, describe_frames, range(n_threads)),
    )


def prepare_video_command(command_name: str, case_input: VideoInput) -> Workload:
    """Prepare `dhbow predict` or `dhbow detect`."""
    return make_command_workload(command_name, case_input.model_paths[command_name], case_input.video_path)


def iter_cases(input_name: str) -> Iterator[Case[VideoInput]]:
    """Yield the cases for one video input."""
    spec = VIDEO_SPECS[input_name]
    for extractor_name in spec.extractor_names:
        yield Case(
            f"extract {extractor_name}",
            "Python",
            partial(prepare_extraction, extractor_name),
            lower_bound=partial(prepare_extraction_bound, extractor_name),
        )
    for command_name in spec.command_names:
        yield Case(
            command_name,
            "command",
            partial(prepare_video_command, command_name),
            lower_bound=partial(prepare_extraction_bound, "dense"),
        )
