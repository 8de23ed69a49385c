"""Tests of results.json, predictions.csv and report.html."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, recall_score

import dhbow
from dhbow.reports.rendering import render_timelines
from dhbow.reports.schema import EncoderResult, EvaluationReport, RunSummary
from tests.support.factories import make_timed_clips

# Both a spreadsheet formula and HTML, unless it is escaped.
UNSAFE_TEXT = "=<img src=x onerror=alert(1)> é #"


def evaluate_overlapping_classes(output_directory, n_classes):
    """Evaluate two encoders on synthetic clips, some of which are misclassified."""
    rng = np.random.default_rng(0)
    class_indices = np.repeat(np.arange(n_classes), 6)
    centers = rng.standard_normal((n_classes, 6))
    class_names = [UNSAFE_TEXT, *(f"AClassWithALongName{index}" for index in range(1, n_classes))]
    clips = dhbow.Collection.from_arrays(
        [centers[index] + rng.normal(0, 0.7, 6) + rng.standard_normal((40, 6)) for index in class_indices],
        names=[f"{UNSAFE_TEXT}{index}" for index in range(len(class_indices))],
        labels=[class_names[index] for index in class_indices],
        groups=np.arange(len(class_indices)) % 3,
    )
    encoders = {"bow": dhbow.BoW(30), "vlad": dhbow.VLAD(2)}
    return dhbow.evaluate(clips, encoders, repeats=2, out=output_directory, command="a <b>")


def run_script(browser, expression):
    return browser.execute_script(f"return {expression}")


def test_result_files_are_consistent(tmp_path):
    result = evaluate_overlapping_classes(tmp_path, 4)["results"][1]
    assert json.loads((tmp_path / "results.json").read_text())["results"][1] == result
    with (tmp_path / "predictions.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["encoder"] == "vlad"]
    assert sorted(row["clip"] for row in rows) == sorted(2 * [f"'{UNSAFE_TEXT}{index}" for index in range(24)])

    y_true = [row["label"].removeprefix("'") for row in rows]
    y_pred = [row["predicted"].removeprefix("'") for row in rows]
    expected_matrix = confusion_matrix(y_true, y_pred)
    assert result["confusion"] == [[*cell, expected_matrix[*cell]] for cell in np.argwhere(expected_matrix).tolist()]
    recalls = [scores["recall"] for scores in result["per_class"]]
    assert recalls == pytest.approx(recall_score(y_true, y_pred, average=None))
    assert np.mean([int(row["correct"]) for row in rows]) == pytest.approx(result["mean"])

    misclassified_names = {row["clip"].removeprefix("'") for row in rows if row["correct"] == "0"}
    assert misclassified_names
    assert {error["clip"] for error in result["worst_mistakes"]} == misclassified_names
    margins = [error["lead"] for error in result["worst_mistakes"]]
    assert margins == sorted(margins, reverse=True)


def test_report_keys_match_typed_dicts(clips):
    report = dhbow.evaluate(clips, dhbow.BoW(4))
    (result,) = report["results"]
    assert report.keys() == EvaluationReport.__required_keys__
    assert result.keys() == EncoderResult.__required_keys__ | {"confusion", "worst_mistakes"}
    assert result["runs"][0].keys() == RunSummary.__required_keys__


def test_evaluate_never_replaces_user_file(tmp_path, clips):
    (tmp_path / "report.html").write_text("user content")
    with pytest.raises(dhbow.OutputExistsError, match="never replaced"):
        dhbow.evaluate(clips, dhbow.BoW(4), out=tmp_path, overwrite=True)


def test_detection_report_renders_in_browser(browser, tmp_path):
    clips = make_timed_clips(labels=(UNSAFE_TEXT, "b"))
    (result,) = dhbow.evaluate(clips, dhbow.BoW(8), n_folds=2, out=tmp_path)["results"]
    browser.get((tmp_path / "report.html").as_uri())
    assert run_script(browser, "document.querySelectorAll('img, script').length") == 0
    for key, css_class in (("true", "true"), ("found", "detected")):
        titles = run_script(browser, f"[...document.querySelectorAll('.{css_class} title')].map(t => t.textContent)")
        assert len(titles) == sum(len(timeline[key]) for timeline in result["timelines"])
        assert any(title.startswith(UNSAFE_TEXT) for title in titles)
    names = run_script(browser, "[...document.querySelectorAll('.video')].map(t => t.firstChild.textContent)")
    assert names == [item["video"] for item in sorted(result["timelines"], key=lambda item: -item["error"])]
    assert run_script(browser, "document.querySelector('.groups').rows.length") == 1 + len(clips)
    header = run_script(browser, "document.querySelector('#encoders').rows[0].innerText")
    assert (header.count("by segments"), header.count("by time")) == (7, 2)


def test_timelines_give_each_of_40_classes_its_own_fill():
    spans = [(index, index + 1, index) for index in range(40)]
    root = ElementTree.fromstring(render_timelines([{"video": "a", "duration": 40, "found": spans}], list(range(40))))
    patterns = {
        f"url(#{item.get('id')})": tuple(str(path.attrib) for path in item) for item in root.findall(".//{*}pattern")
    }
    fills = [rect.get("fill") for rect in root.findall(".//{*}rect[{*}title]")]
    assert len({patterns.get(fill, fill) for fill in fills}) == 40


@pytest.mark.parametrize("n_classes", [10, 101])
def test_classification_report_renders_in_browser(browser, tmp_path, n_classes):
    result = evaluate_overlapping_classes(tmp_path, n_classes)["results"][0]
    browser.get((tmp_path / "report.html").as_uri())
    assert run_script(browser, "document.querySelectorAll('img, script, link, b:not(td > b)').length") == 0
    assert run_script(browser, "performance.getEntriesByType('resource').length") == 0
    assert run_script(browser, "document.documentElement.scrollWidth <= innerWidth")

    expected_score = f"{100 * result['mean']:.1f} ± {100 * result['std']:.1f}"
    assert expected_score in run_script(browser, "document.querySelector('#encoders').innerText")
    assert run_script(browser, "document.querySelector('.errors td').innerText") == result["worst_mistakes"][0]["clip"]
    assert run_script(browser, "document.querySelector('.classes').rows.length") == n_classes + 1
    assert f"numpy {np.__version__}" in run_script(browser, "document.querySelector('#configuration').innerText")

    matrix = "document.querySelector('.confusion')"
    assert run_script(browser, f"{matrix}.querySelectorAll('rect > title').length") == len(result["confusion"])
    matrix_bounds = run_script(browser, f"{matrix}.getBoundingClientRect()")
    label_bounds = run_script(browser, f"[...{matrix}.querySelectorAll('text')].map(t => t.getBoundingClientRect())")
    assert matrix_bounds["width"] < 1200
    assert min(bounds["left"] for bounds in label_bounds) >= matrix_bounds["left"]
    assert min(bounds["top"] for bounds in label_bounds) >= matrix_bounds["top"]
