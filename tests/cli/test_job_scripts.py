"""The scripts in jobs/, on small synthetic data."""

import csv
import runpy
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import zarr
from distributed import LocalCluster

import dhbow
from dhbow.ingest.video_reader import VideoReader
from tests.support.commands import SMALL_MODEL_OPTIONS
from tests.support.processes import REPOSITORY_ROOT, run_python

JOBS_DIRECTORY = REPOSITORY_ROOT / "jobs"


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def compute_run_scores(clips, encoder):
    return [run["score"] for run in dhbow.evaluate(clips, encoder)["results"][0]["runs"]]


def run_template(name, monkeypatch, *arguments):
    """Run a job template in this process, which has already loaded the kernels."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(JOBS_DIRECTORY / name), run_name="__main__")


def test_video_template_reuses_its_store(videos, tmp_path, monkeypatch, capsys):
    video_directory = shutil.copytree(videos, tmp_path / "videos")
    output_directory = tmp_path / "out"
    run_job = partial(run_template, "train_from_videos.py", monkeypatch, video_directory, output_directory)
    run_job("--words", 4, "--levels", 1)

    monkeypatch.setattr(VideoReader, "write_clips", lambda *_: pytest.fail("A video was extracted again."))
    run_job("--group-pattern", r"actor\d", *SMALL_MODEL_OPTIONS)
    clips = dhbow.open_collection(output_directory / "clips.zarr")
    report = dhbow.evaluate(clips, dhbow.make_model(clips, n_words=16, n_levels=2), group_pattern=r"actor\d")
    assert f"groups: {report['results'][0]['mean']:.1%}" in capsys.readouterr().out
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "clips.zarr",
        "hbow-16x2.model",
        "hbow-4x1.model",
    ]
    assert dhbow.load_model(output_directory / "hbow-16x2.model").classes_.tolist() == ["bow", "walk"]

    run_job("--words", 4, "--levels", 1)  # replaces its model
    (video_directory / "bow/actor0_bow.mp4").unlink()
    with pytest.raises(SystemExit, match=r"actor0_bow\.mp4, which is not in"):
        run_job()
    shutil.copy(video_directory / "bow/actor1_bow.mp4", video_directory / "bow/actor0_bow.mp4")
    with pytest.raises(dhbow.InputError, match="other content"):
        run_job()


def test_zarr_template_encodes_the_current_array(clips, tmp_path, monkeypatch):
    group = zarr.create_group(tmp_path / "input.zarr")
    group.create_array("offsets", data=np.cumsum([0, *clips.sizes]))
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        arguments = (tmp_path / "input.zarr", tmp_path / "out", "--scheduler", cluster.scheduler_address)
        for n_words, scale in [(4, 1), (8, 1), (4, -3)]:
            arrays = [rows**2 * scale for rows in clips]
            group.create_array("descriptors", data=np.concatenate(arrays), chunks=(500, clips.width), overwrite=True)
            run_template("encode_from_zarr.py", monkeypatch, *arguments, "--words", n_words)
            expected = dhbow.HBoW(n_words, 2, random_state=0).fit(arrays)
            vectors, _ = dhbow.load_vectors(tmp_path / f"out/hbow-{n_words}x2.zarr")
            np.testing.assert_array_equal(vectors, expected.transform(arrays))
            model = dhbow.load_model(tmp_path / f"out/hbow-{n_words}x2.model")
            np.testing.assert_array_equal(model.codebooks_, expected.codebooks_)


def test_hbow_experiments_write_scores_tables_and_figures(clips, tmp_path):
    clips.save(tmp_path / "store")
    output_directory = tmp_path / "out"
    options = ("--words", 4, 8, "--supervector-words", 2, "--levels", 3, "--most-words", 16, "--repeats", 1)
    run_python(JOBS_DIRECTORY / "experiments/hbow_experiments.py", tmp_path / "store", output_directory, *options)

    rows = [row for row in read_csv_rows(output_directory / "measurements.csv") if row["experiment"] == "depth"]
    assert len(rows) == 3 * (2 * 3 * 3 - 1)  # the third level of 8 words with rho=2 exceeds the limit
    scores = [float(row["score"]) for row in rows if (row["words"], row["rho"], row["levels"]) == ("4.0", "0.5", "2.0")]
    assert scores == pytest.approx(compute_run_scores(clips, dhbow.HBoW(4, 2, rho=0.5, max_rows=None)))
    assert "| Fisher | 2 |" in (output_directory / "tables.md").read_text("utf-8")
    assert len(list(output_directory.glob("*.png"))) == 3


def test_fast_bow_experiments_write_scores_tables_and_figures(clips, tmp_path):
    stored_clips = clips.save(tmp_path / "store")
    output_directory = tmp_path / "out"
    options = ("--words", 2, 200, "--most-flat-words", 2, "--chains", "2x2", "1x4", "--repeats", 1)
    run_python(JOBS_DIRECTORY / "experiments/fast_bow_experiments.py", tmp_path / "store", output_directory, *options)

    rows = read_csv_rows(output_directory / "scores.csv")
    assert len(rows) == 3 * (2 * 7 + 2 + 3)
    scores = [float(row["paper"]) for row in rows if (row["method"], row["words"]) == ("Fast-BoW, √d", "2")]
    model = dhbow.make_model(stored_clips, "fast-bow", preset="fast-bow-paper", n_words=2)
    assert scores == compute_run_scores(stored_clips, model)
    assert "| Fast HBoW, 2 levels |" in (output_directory / "tables.md").read_text("utf-8")
    assert len(list(output_directory.glob("*.png"))) == 2


def test_paper_tables_equal_evaluate_and_fit_no_scored_clip(clips, tmp_path, monkeypatch, capsys):
    noisy_clips = dhbow.Collection.from_arrays(
        [
            np.tile(rows, (3, 1)) + np.random.default_rng(index).normal(0, 12, (3 * len(rows), 12))
            for index, rows in enumerate(clips)
        ],
        names=clips.names,
        labels=clips.labels,
        positions=[np.tile(clips.positions(index), (3, 1)) for index in range(len(clips))],
    ).save(tmp_path / "store")
    monkeypatch.syspath_prepend(JOBS_DIRECTORY / "experiments")

    def read_table(*options):
        run_template("experiments/paper_tables.py", monkeypatch, tmp_path / "store", *options)
        return dict(line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])

    table = read_table("--encoders", "hbow", "--fast-bow-words", 4)
    for name, model in {
        "HBoW": dhbow.make_model(noisy_clips, "hbow", preset="hbow-paper"),
        "Fast-BoW, k = 4": dhbow.make_model(noisy_clips, "fast-bow", preset="fast-bow-paper", n_words=4),
    }.items():
        assert table[name] == f"{100 * np.mean(compute_run_scores(noisy_clips, model)):.1f}"

    table = read_table("--encoders", "--fast-bow-words", 4, "--codebook-splits", 1)
    plan = dhbow.make_trial(noisy_clips)
    encoder, svm = dhbow.make_model(noisy_clips, "bow", preset="fast-bow-paper", n_words=4)
    vectors = encoder.fit(noisy_clips[plan.splits[0].test]).transform(noisy_clips)
    scores = [
        plan.score(svm.fit(vectors[split.train], clips.labels[split.train]), vectors[split.test], split)
        for split in plan.splits[1:]
    ]
    assert table["Seq-BoW, k = 4"] == f"{100 * np.mean(scores):.1f}"


def test_scale_benchmark_generates_and_processes_a_store(clips, tmp_path):
    script = JOBS_DIRECTORY / "benchmarks/scale.py"
    clips.save(tmp_path / "source")
    run_python(script, "make", tmp_path / "source", tmp_path / "scaled", "--size", "kth", "--share", 0.1)
    scaled_clips = dhbow.open_collection(tmp_path / "scaled")
    assert len(scaled_clips) == 60
    assert len(set(scaled_clips.labels)) == 6
    assert scaled_clips.sizes.mean() == pytest.approx(849, rel=0.15)

    options = ("--workers", 1, "--encoder", "fisher", "--words", 2, "--pyramid")
    output = run_python(script, "run", tmp_path / "scaled", *options).stdout
    first_column = [line.split()[1] for line in output.splitlines() if line.startswith("| ")]
    assert first_column == ["stage", "fit", "encode", "evaluate"]
    assert "Workers restarted: 0. Bytes spilled: 0." in output
