"""Lists what programs can depend on. Run as a module, it prints that as released/interface.json holds it."""

import ast
import inspect
import json

import nbformat

import scalelab
from scalelab.cli import cli
from scalelab.results import paths


def arguments(function):
    """In order, with the defaults of those that have one."""
    return [
        [each.name, each.kind.name, getattr(each.default, "__name__", repr(each.default))]
        for each in inspect.signature(function).parameters.values()
    ]


def notebook_parameters(file):
    [cell] = [cell for cell in nbformat.read(file, 4).cells if "parameters" in cell.metadata.get("tags", [])]
    return [line.targets[0].id for line in ast.parse(cell.source).body]


def interface():
    public = {name: getattr(scalelab, name) for name in scalelab.__all__}
    return {
        "names": {name: arguments(each) if inspect.isfunction(each) else [] for name, each in public.items()},
        "commands": {
            name: [flag for option in command.params for flag in option.opts if flag.startswith("-")]
            for name, command in cli.commands.items()
        },
        "notebooks": {file.stem: notebook_parameters(file) for file in sorted(paths.NOTEBOOKS.glob("*.ipynb"))},
    }


if __name__ == "__main__":
    groups = (
        f"{json.dumps(group)}: {{\n"
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in found.items())
        + "\n}"
        for group, found in interface().items()
    )
    print("{" + ", ".join(groups) + "}")
