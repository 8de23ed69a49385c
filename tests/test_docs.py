"""Runs the commands and examples of the manual, and checks its links."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner

from dhbow.cli.main import cli
from dhbow.evaluation.split_files import read_hmdb51
from tests.support.descriptor_files import make_stip1_text, make_stip2_text, write_file
from tests.support.factories import UCF_YOUTUBE_NAMES, make_official_clips, make_one_hot_clips
from tests.support.manual import ROOT, read_code_blocks


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_page_commands(page_name, evaluate_options=()):
    """Run the shell commands of a page, and return the standard output of each dhbow command."""
    outputs = []
    for line in "".join(read_code_blocks(page_name, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            subprocess.run([sys.executable, ROOT / arguments[0], *arguments[1:]], check=True)
            continue
        if arguments[0] == "evaluate":
            arguments += evaluate_options
        result = CliRunner().invoke(cli, arguments)
        assert result.exit_code == 0, result.output
        outputs.append(result.stdout)
    return outputs


def write_shape_images(directory, rng):
    """Write synthetic images of discs and of crosses. The first is blank, so it has no descriptors."""
    for index in range(20):
        label = ("discs", "crosses")[index % 2]
        image = np.zeros((120, 160), np.uint8)
        n_shapes = 8 if index else 0
        for position in rng.integers(10, 110, (n_shapes, 2)).tolist():
            if label == "discs":
                cv2.circle(image, position, 6, 255, -1)
            else:
                cv2.drawMarker(image, position, 255, thickness=2)
        write_file(directory / label / f"{index}.png", cv2.imencode(".png", image)[1].tobytes())


def list_anchors(page):
    section_titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in section_titles]


def test_python_guide_examples_run():
    namespace = {}
    for block in read_code_blocks("python.md", "python"):
        exec(block, namespace)
    assert namespace["vectors"].shape == (40, 48)
    assert [prediction.label for prediction in namespace["predictions"]] == namespace["labels"]


def test_dask_guide_examples_run():
    namespace = {}
    for block in read_code_blocks("dask.md", "python"):
        exec(block, namespace)
    np.testing.assert_array_equal(namespace["first_vectors"], namespace["vectors"][:3])
    np.testing.assert_array_equal(da.from_zarr("vectors-array.zarr"), namespace["vectors"])
    np.testing.assert_allclose(namespace["clip_means"][1], np.sqrt(namespace["values"][500:1000]).mean(0), rtol=1e-5)
    assert namespace["table_clips"].labels.tolist() == ["run", "sit", "run"]
    assert namespace["cluster_sizes"].sum() == 20_000


def test_tutorial_commands_run(videos, tmp_path, rng):
    shutil.copytree(videos, "videos")
    shutil.copytree(videos / "bow", "new-videos")
    write_shape_images(tmp_path / "images", rng)
    _, scores, _, predictions, *_, matches, _, image_summary, image_scores = run_page_commands("tutorial.md")
    assert re.search(r"hbow +groups +accuracy +100", scores)
    assert "actor0_bow.mp4,bow," in predictions
    assert matches.splitlines()[1].startswith("walk/")
    assert "20 (1 empty" in image_summary
    assert float(re.search(r"([\d.]+)%", image_scores)[1]) > 70


def test_long_recordings_commands_run(recordings, capsys):
    shutil.copytree(recordings, "recordings")
    shutil.move("recordings/labels.csv", "labels.csv")
    shutil.copy("recordings/actor0.mp4", "monday.mp4")
    outputs = run_page_commands("long-recordings.md")
    assert float(re.search(r"segment f1 +([\d.]+)%", outputs[1])[1]) > 80
    assert Path("monday/monday.srt").read_text().count("-->") == len(outputs[3].splitlines()) - 1 == 4
    exec(*read_code_blocks("long-recordings.md", "python"), {})
    assert capsys.readouterr().out.count("Segment(") == 4


def test_network_guide_example_runs(videos):
    shutil.copytree(videos, "videos")
    shutil.copytree(videos / "bow", "new-videos")
    namespace = {}
    exec(*read_code_blocks("networks.md", "python"), namespace)
    assert [prediction.label for prediction in namespace["predictions"]] == ["bow"] * 3


def test_data_set_commands_run(real_data, tmp_path):
    split_directories = {
        "hmdb51": "testTrainMulti_7030_splits",
        "ucf101": "ucfTrainTestlist",
        "olympic": "train_test_split",
        "hollywood2": "ClipSets",
    }
    for protocol, directory in split_directories.items():
        shutil.copytree(real_data / "splits" / protocol, directory, copy_function=shutil.copyfile)
    hmdb_splits = read_hmdb51(real_data / "splits/hmdb51")
    for index, (key, name) in enumerate(list(hmdb_splits.listed_names.items())[:200:5]):
        write_file(tmp_path / f"hmdb51_org_stips/{hmdb_splits.labels[key][0]}/{name}.txt", make_stip1_text(index))
    for archive_number, label in enumerate(("Archery", "YoYo"), 1):
        names = [f"v_{label}_g{group:02}_c01" for group in range(1, 26, 3)]
        write_file(tmp_path / f"UCF101_STIP_Part{archive_number}/{label}.txt", make_stip2_text(*names))
    for protocol in ("kth", "olympic", "hollywood2"):
        make_official_clips(real_data, protocol)[::3].save(f"{protocol}.zarr")
    make_one_hot_clips(UCF_YOUTUBE_NAMES).save("youtube.zarr")
    make_one_hot_clips(["daria_bend", "daria_run", "eli_bend", "eli_run"], list("abcd")).save("weizmann.zarr")
    outputs = run_page_commands("data-sets.md", ["--words", "1", "--levels", "1"])
    assert ["cannot be compared with published results" in output for output in outputs] == [False] * 2 + [True] * 7


def test_links_have_targets():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in list_anchors(target), (page.name, anchor)


def test_architecture_page_names_existing_code():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    references = re.findall(r"`([\w/]+\.py)`(?:: `([\w.]+)`)?", page)
    assert references
    for path, qualified_name in references:
        source = (ROOT / ("" if path.startswith("tests/") else "dhbow") / path).read_text("utf-8")
        for name in filter(None, qualified_name.split(".")):
            assert re.search(rf"(def|class) {name}\b", source), (path, name)
