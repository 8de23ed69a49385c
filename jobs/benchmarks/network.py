"""Compare the speed and the tokens of dhbow's DINOv2 with those of the publisher's model in PyTorch, on one thread.

    pip install torch transformers
    python jobs/benchmarks/network.py VIDEOS

Each implementation processes the middle frame of several videos, in turns. The script prints a Markdown table.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import Dinov2Model

import dhbow
from dhbow.features.networks.dinov2 import DINOV2_SMALL
from dhbow.features.networks.dinov2_graph import IMAGENET_MEAN, IMAGENET_STD, PATCH_PIXELS
from dhbow.ingest.discovery import VIDEOS, find_files
from dhbow.utils.sampling import select_evenly

type TokenFunction = Callable[[np.ndarray], np.ndarray]

REFERENCE_NAME = "PyTorch, eager"


def read_middle_frames(video_directory: str, max_videos: int) -> list[np.ndarray]:
    """Return one frame of each video, at the extractor's size and without a margin."""
    images = []
    for path, _ in select_evenly(find_files(video_directory, VIDEOS), max_videos):
        frames = list(dhbow.Dinov2().open_video(path))
        pixels = frames[len(frames) // 2].pixels
        height, width = np.array(pixels.shape[:2]) // PATCH_PIXELS * PATCH_PIXELS
        images.append(pixels[:height, :width])
    return images


def make_reference_function() -> TokenFunction:
    torch.set_num_threads(1)
    model = Dinov2Model.from_pretrained(DINOV2_SMALL.repository, revision=DINOV2_SMALL.revision).eval()

    @torch.inference_mode()
    def compute_tokens(pixels: np.ndarray) -> np.ndarray:
        image = ((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32).transpose(2, 0, 1)
        tokens = model(torch.from_numpy(image[None])).last_hidden_state[0, 1:]
        return torch.nn.functional.normalize(tokens).numpy()

    return compute_tokens


def make_dhbow_function(extractor: dhbow.Dinov2) -> TokenFunction:
    return lambda pixels: extractor.describe_image(pixels)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", help="directory of videos")
    parser.add_argument("--frames", type=int, default=30, help="number of videos (default: %(default)s)")
    arguments = parser.parse_args()
    images = read_middle_frames(arguments.videos, arguments.frames)
    functions = {
        REFERENCE_NAME: make_reference_function(),
        "dhbow, float32": make_dhbow_function(dhbow.Dinov2(precision="float32")),
        "dhbow, int8": make_dhbow_function(dhbow.Dinov2(precision="int8")),
    }
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    tokens: dict[str, list[np.ndarray]] = {name: [] for name in functions}
    for pixels in images:
        for name, compute_tokens in functions.items():
            start_time = time.perf_counter()
            tokens[name].append(compute_tokens(pixels))
            seconds[name].append(time.perf_counter() - start_time)

    print("| implementation | median ms per frame | speedup | mean cosine | minimum cosine |\n|---|---|---|---|---|")
    for name in functions:
        cosines = (np.vstack(tokens[name]) * np.vstack(tokens[REFERENCE_NAME])).sum(axis=1)
        median_seconds = np.median(seconds[name])
        speedup = np.median(seconds[REFERENCE_NAME]) / median_seconds
        print(f"| {name} | {1e3 * median_seconds:.0f} | {speedup:.2f} | {cosines.mean():.4f} | {cosines.min():.4f} |")


if __name__ == "__main__":
    main()
