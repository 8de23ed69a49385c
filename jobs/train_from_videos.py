"""Train and evaluate an action classifier on a directory with one subdirectory of videos for each class.

    python jobs/train_from_videos.py VIDEOS OUTPUT --words 1000 --levels 2 --group-pattern '^([^_]+)_'

Another run reuses OUTPUT/clips.zarr: it finishes an interrupted extraction, adds new videos, and stops if a video or
the extractor has changed, or if a video does not decode. Each --words and --levels has its own model file.
"""

import argparse
import sys
from pathlib import Path

import dhbow

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("videos", type=Path, help="input directory")
parser.add_argument("output", type=Path, help="directory for the store and the models")
parser.add_argument("--words", type=int, default=1000, help="number of visual words per level")
parser.add_argument("--levels", type=int, default=2, help="number of HBoW levels")
parser.add_argument("--group-pattern", help="regular expression for the person in a file name; enables evaluation")
parser.add_argument("--workers", type=int, help="number of local worker processes (default: use threads)")
parser.add_argument("--scheduler", help="address of a Dask scheduler")
arguments = parser.parse_args()
store_path = arguments.output / "clips.zarr"
model_path = arguments.output / f"hbow-{arguments.words}x{arguments.levels}.model"

with dhbow.cluster(arguments.workers, arguments.scheduler), dhbow.show_progress():
    clips = dhbow.extract(arguments.videos, store_path, features=dhbow.Dense(), append=True)
    # Appending never removes a clip.
    if removed_names := [name for name in clips.names if not (arguments.videos / name).exists()]:
        sys.exit(f"{store_path} has {removed_names[0]}, which is not in {arguments.videos}. Use a new OUTPUT.")

    pipeline = dhbow.make_model(clips, "hbow", n_words=arguments.words, n_levels=arguments.levels)
    with dhbow.resumable(model_path.with_suffix(".checkpoints")):
        dhbow.save_model(dhbow.train(clips, pipeline), model_path, overwrite=True)
        print(f"Saved {model_path}")
        if arguments.group_pattern:
            report = dhbow.evaluate(clips, pipeline, group_pattern=arguments.group_pattern)
            print(f"Accuracy under protocol {report['protocol']}: {report['results'][0]['mean']:.1%}")
