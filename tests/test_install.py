"""lcm installed outside its checkout, from a wheel and from a git URL, beside its main dependencies alone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

MAIN_JOB = """
import sys

sys.modules.update(dict.fromkeys(["timm", "torchvision", "transformers", "ray"]))  # Importing them now fails.
import lcm, lcm.cli

assert lcm.__file__.startswith(sys.argv[1]), lcm.__file__
assert lcm.cli.run(["predict", "net.py:build", "--device", "rtx4090", "--json", "--html", "report.html"]) == 0
assert lcm.cli.run(["predict", "timm:resnet50", "--device", "rtx4090"]) == 1
assert not {"mlflow", "matplotlib", "sklearn", "torch._dynamo"} & set(sys.modules)
"""
NET = """
import torch

def build():
    return torch.nn.Conv2d(3, 64, 7), (torch.ones(32, 3, 224, 224),)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def files_of(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in (folder / "lcm").rglob("*") if path.is_file()
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(CHECKOUT / "lcm", folder / "lcm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def test_the_wheel_holds_every_file_of_the_package(source, from_wheel):
    assert files_of(from_wheel).keys() == files_of(source).keys()
    assert (from_wheel / "bin" / "lcm").exists()


def test_the_wheel_predicts_without_the_extras_and_imports_no_tracker(from_wheel, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    environment = os.environ | {"PYTHONPATH": str(from_wheel)}
    result = run(sys.executable, "-B", "-c", MAIN_JOB, from_wheel, cwd=tmp_path, env=environment)
    assert json.loads(result.stdout)["time_ms"]["value"] > 0
    assert "pip install" in result.stderr
    assert "<style>" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_same_as_the_wheel(source, from_wheel, tmp_path):
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run(*git, *command)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", tmp_path, f"git+{source.as_uri()}")
    assert files_of(tmp_path) == files_of(from_wheel)
