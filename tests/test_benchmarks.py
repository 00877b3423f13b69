"""CI does not run the benchmarks, so a move in the library could break them unseen."""

import ast
from pathlib import Path


def test_what_the_benchmarks_import_from_the_library_exists():
    files = (Path(__file__).parents[1] / "benchmarks").rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("scalelab")]
    assert imports
    for node in imports:
        module = __import__(node.module, fromlist=(names := [each.name for each in node.names]))
        assert [name for name in names if not hasattr(module, name)] == []
