"""Checks which packages each process imports, and that the lock file matches pyproject.toml."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_frontend_imports_no_inference_library():
    libraries = {"py3langid", "torch", "transformers"}
    code = f"import sys, server.frontend.main; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_help_imports_no_slow_packages():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "server", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "transcribe" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "aiohttp"}


def test_lock_file_satisfies_project_dependencies():
    lines = (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pins[requirement.name] in requirement.specifier
