"""CI does not run the benchmarks, so a move in the library could break them unseen."""

import ast
from pathlib import Path

import pytest

FILES = sorted((Path(__file__).parents[1] / "benchmarks").rglob("*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_what_a_benchmark_imports_from_the_library_exists(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scalelab"):
            module = __import__(node.module, fromlist=(names := [each.name for each in node.names]))
            assert [name for name in names if not hasattr(module, name)] == []
