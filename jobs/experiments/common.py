"""Share the command line, the main loop and the output helpers between the two papers' experiments."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import dhbow
from dhbow.classifiers.svm import OneVsRestSVM
from dhbow.evaluation.plans import EvaluationPlan
from dhbow.evaluation.protocols import Split

type Record = dict[str, object]  # one row of a CSV file, by column name
type AxisSharing = bool | Literal["row", "col"]

FIGURE_DPI = 80
SUBPLOT_WIDTH_INCHES = 3.6
SUBPLOT_HEIGHT_INCHES = 3
GRID_ALPHA = 0.3


class ExperimentRun:
    """Hold the clips for one seed on one split. Estimators are fitted on `train_clips` only."""

    def __init__(self, plan: EvaluationPlan, split: Split, seed: int) -> None:
        self.plan = plan
        self.split = split
        self.seed = seed
        self.train_clips = plan.clips[split.train]
        self.test_clips = plan.clips[split.test]

    @property
    def metadata(self) -> Record:
        """Return the CSV columns that identify this run."""
        return {"seed": self.seed, "split": self.split.name, "metric": self.plan.metric}

    def fit_svm(self, svm: OneVsRestSVM, train_vectors: np.ndarray) -> None:
        """Fit `svm` on the vectors of the training clips, excluding empty clips as `dhbow.train` does."""
        has_descriptors = self.train_clips.sizes > 0
        svm.fit(train_vectors[has_descriptors], self.train_clips[has_descriptors].label_sets)

    def score_svm(self, svm: OneVsRestSVM, test_vectors: np.ndarray) -> float:
        """Return the metric of the fitted `svm` on the vectors of the test clips."""
        return self.plan.score(svm, test_vectors, self.split)

    def fit_and_score_svm(self, svm: OneVsRestSVM, vectors: np.ndarray) -> float:
        """Fit `svm` and return its test score, given the `vectors` of all clips."""
        self.fit_svm(svm, vectors[self.split.train])
        return self.score_svm(svm, vectors[self.split.test])


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select the clips, their splits and the cluster."""
    parser.add_argument("store", help="labeled descriptor store")
    parser.add_argument("--protocol", help="as in `dhbow evaluate`")
    parser.add_argument("--group-pattern", help="as in `dhbow evaluate`")
    parser.add_argument("--workers", type=int, help="number of local worker processes (default: use threads)")
    parser.add_argument("--scheduler", help="address of a Dask scheduler")


def make_argument_parser(description: str | None, default_repeats: int) -> argparse.ArgumentParser:
    """Return a parser with the arguments of the scripts that write figures."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_store_arguments(parser)
    parser.add_argument("out", type=Path, help="new or empty output directory")
    parser.add_argument("--repeats", type=int, default=default_repeats, help="number of seeds (default: %(default)s)")
    return parser


def parse_common_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line and validate the arguments that `make_argument_parser` defines."""
    arguments = parser.parse_args()
    if arguments.out.exists() and (arguments.out.is_file() or any(arguments.out.iterdir())):
        parser.error(f"out={arguments.out} must be a new or empty directory")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be >= 1, got {arguments.repeats}")
    return arguments


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a one-line message instead of a traceback if the block raises DhbowError."""
    try:
        yield
    except dhbow.DhbowError as error:
        sys.exit(f"Error: {error}")


def load_evaluation_plan(arguments: argparse.Namespace) -> EvaluationPlan:
    """Open the store and split its clips by the requested protocol."""
    clips = dhbow.open_collection(arguments.store)
    return dhbow.make_trial(clips, arguments.protocol, group_pattern=arguments.group_pattern)


def run_experiments(
    plan: EvaluationPlan,
    arguments: argparse.Namespace,
    measure_run: Callable[[ExperimentRun, argparse.Namespace], Iterable[Record]],
    csv_name: str,
) -> None:
    """Call `measure_run` for every seed and split, and write its records to `csv_name` in the output directory."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    records: list[Record] = []
    with dhbow.cluster(arguments.workers, arguments.scheduler):
        for seed in range(arguments.repeats):
            for split in plan.splits:
                print(f"Seed {seed}, {split.name}", file=sys.stderr)
                records.extend(measure_run(ExperimentRun(plan, split, seed), arguments))
            # Writing after each seed preserves the completed seeds if the script is interrupted.
            write_records(records, arguments.out / csv_name)


def write_records(records: Iterable[Record], path: Path) -> None:
    """Write `records` to a CSV file."""
    pd.DataFrame(records).to_csv(path, index=False)


def get_metric_label(records: pd.DataFrame) -> str:
    """Return the axis label for the metric that `records` were scored with."""
    metric_name = records["metric"][0].replace("_", " ")
    return f"{metric_name}, %"


def make_subplots(
    n_rows: int, n_columns: int, *, sharex: AxisSharing = False, sharey: AxisSharing = False
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its array of axes, each with grid lines behind the data."""
    figure_size = (SUBPLOT_WIDTH_INCHES * n_columns, SUBPLOT_HEIGHT_INCHES * n_rows)
    figure = Figure(figsize=figure_size, layout="constrained")
    axes = figure.subplots(n_rows, n_columns, sharex=sharex, sharey=sharey)
    for ax in axes.flat:
        ax.grid(alpha=GRID_ALPHA)
        ax.set_axisbelow(True)
    return figure, axes


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table without a trailing newline."""
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *rows])


def write_markdown_tables(tables: Iterable[str], output_directory: Path) -> None:
    """Write `tables` to tables.md in `output_directory`."""
    text = "\n\n".join(tables) + "\n"
    (output_directory / "tables.md").write_text(text, "utf-8")
