"""The benchmarks import internal modules, so a rename must fail here and not at the next measurement."""

import importlib
from pathlib import Path

import pytest

BENCHMARKS_DIRECTORY = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("path", sorted(BENCHMARKS_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_benchmark_imports_and_has_docstring(path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    module = importlib.import_module(path.stem)
    assert Path(module.__file__) == path, "another module of that name shadows the benchmark"
    assert module.__doc__
