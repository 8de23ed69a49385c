"""Checks what a type checker reports about a user's script."""

import re
import subprocess
import sys
from pathlib import Path

import dhbow

# Each line that mypy must reject ends with the error code.
USER_SCRIPT = """
from typing import assert_type

import numpy as np

import dhbow

clips = dhbow.open_collection("clips.zarr")
encoder = dhbow.HBoW(n_words=3, normalization="intra", random_state=0).fit([np.zeros((5, 2))])
assert_type(encoder, dhbow.HBoW)
assert_type(clips[:2], dhbow.Collection)
assert_type(dhbow.predict(dhbow.train(clips, encoder), clips), list[dhbow.Prediction])
assert_type(dhbow.evaluate(clips, encoder)["results"][0]["mean"], float)
assert_type(dhbow.__version__, str)

dhbow.HBoW(n_wrods=3)  # call-arg
dhbow.HBow()  # attr-defined
dhbow.HBoW(normalization="intar")  # arg-type
dhbow.KMeans(refine="loyd")  # arg-type
dhbow.detect(dhbow.load_model("model"), "videos")[0].segmnets  # attr-defined
"""


def test_mypy_rejects_exactly_the_mistakes_in_a_user_script(tmp_path):
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    # With the project's own configuration, mypy reuses the cache of the lint task.
    result = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "script.py"],
        cwd=Path(dhbow.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    reported_errors = re.findall(r"script\.py:(\d+): error: .*\[([\w-]+)\]$", result.stdout, re.MULTILINE)
    expected_errors = [
        (str(line_number), line.partition("# ")[2])
        for line_number, line in enumerate(USER_SCRIPT.splitlines(), 1)
        if "# " in line
    ]
    assert reported_errors == expected_errors, result.stdout + result.stderr
