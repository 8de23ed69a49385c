"""Install dhbow into .venv, and run a task there. This script needs only the Python version in .python-version.

python bootstrap.py demo        run `dhbow demo`; any other dhbow command works too
python bootstrap.py test        run the tests; further arguments are passed to pytest
python bootstrap.py lint        run ruff, mypy and import-linter
python bootstrap.py docs        build the manual into build/docs, with warnings as errors
python bootstrap.py upgrade     upgrade every library to the latest release that the others allow
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROJECT_CONFIG = ROOT / "pyproject.toml"
SCRIPTS_DIRECTORY = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
TASK_EXTRAS = ("test", "lint", "docs")  # each task has an extra of the same name in pyproject.toml
LINT_COMMANDS = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"], ["lint-imports", "--no-cache"]]


def run_program(program: str, *arguments: str, directory: Path | None = None) -> None:
    """Run a program from .venv, and exit with its status if it fails."""
    status = subprocess.call([str(SCRIPTS_DIRECTORY / program), *arguments], cwd=directory)
    if status:
        sys.exit(status)


def find_interpreter() -> str:
    """Return the path of the Python version in .python-version. The tests need libraries that have no later build."""
    required_version = (ROOT / ".python-version").read_text().strip()
    if sys.version.startswith(f"{required_version}."):
        return sys.executable
    interpreter = shutil.which(f"python{required_version}")
    if interpreter is None:
        sys.exit(f"This script needs Python {required_version}. With a later version, run 'pip install .' instead.")
    return interpreter


def get_marker_path(extra: str | None) -> Path:
    """Return the file that holds the pyproject.toml with which `extra`, or the package alone, was last installed."""
    return ROOT / ".venv" / f"installed-{extra or 'core'}"


def install_package(extras: Sequence[str], *pip_options: str) -> None:
    print("Installing into .venv; this takes a few minutes the first time.", file=sys.stderr, flush=True)
    if not any(SCRIPTS_DIRECTORY.glob("pip*")):
        subprocess.run([find_interpreter(), "-m", "venv", ".venv"], cwd=ROOT, check=True)
    requirement = f".[{','.join(extras)}]" if extras else "."
    run_program("python", "-m", "pip", "install", "--quiet", *pip_options, "--editable", requirement, directory=ROOT)
    for extra in (None, *extras):
        get_marker_path(extra).write_bytes(PROJECT_CONFIG.read_bytes())


def install_if_outdated(extra: str | None) -> None:
    marker_path = get_marker_path(extra)
    if not marker_path.exists() or marker_path.read_bytes() != PROJECT_CONFIG.read_bytes():
        install_package([extra] if extra else [])


def upgrade_libraries(*pip_options: str) -> None:
    """Upgrade eagerly: pip otherwise keeps any installed release that satisfies pyproject.toml."""
    install_package(TASK_EXTRAS, "--upgrade", "--upgrade-strategy=eager", *pip_options)
    print("Releases that another library's requirements hold back:", flush=True)
    run_program("python", "-m", "pip", "list", "--outdated", "--exclude=pip", "--exclude-editable")


def build_manual(*sphinx_arguments: str) -> None:
    # autosummary does not remove the page of an object that is no longer listed.
    shutil.rmtree(ROOT / "docs" / "generated", ignore_errors=True)
    options = ["--quiet", "--fresh-env", "--fail-on-warning", *sphinx_arguments]
    run_program("python", "-m", "sphinx", *options, "docs", "build/docs", directory=ROOT)
    print(f"Manual: {ROOT / 'build' / 'docs' / 'index.html'}")


def main(command: str = "--help", *arguments: str) -> None:
    if command != "upgrade":
        install_if_outdated(command if command in TASK_EXTRAS else None)
    match command:
        case "upgrade":
            upgrade_libraries(*arguments)
        case "test":
            run_program("python", "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *arguments, directory=ROOT)
        case "lint":
            for lint_command in LINT_COMMANDS:
                run_program(*lint_command, directory=ROOT)
        case "docs":
            build_manual(*arguments)
        case _:
            run_program("python", "-m", "dhbow", command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
