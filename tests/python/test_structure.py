"""Rules about the source that import-linter cannot check."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torch
from torch import nn

import torchhooks as th

ROOT = Path(th.__file__).parent


def private_names(*objects):
    names = {name for each in objects for name in dir(each)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_torchs_private_api_is_used_in_one_file():
    nodes = {
        file: list(ast.walk(ast.parse(file.read_text())))
        for file in ROOT.rglob("*.py")
        if file != ROOT / "utils" / "private.py"
    }
    theirs = private_names(torch, torch.autograd, torch.ones(1), nn.Conv1d(1, 1, 1))
    found = set()
    for file, own in nodes.items():
        for node in own:
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
                from_torch = ast.unparse(node).startswith(("torch.", "nn.")) and node.attr[0] == "_"
                if node.attr in theirs or (from_torch and not node.attr.endswith("__")):
                    found.add((file.name, node.attr))
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
                found |= {(file.name, part) for part in node.module.split(".") if part[0] == "_"}
    assert found == set()


def test_what_functions_return_and_raise_is_exported():
    model = nn.Sequential(nn.Linear(1, 1))
    table = th.layer_info(model)
    results = (table, table[0], th.model_sizes(model), th.extract_activations(model, [[1.0]]))
    errors = [kind for kind in th.TorchhooksError.__subclasses__() if ".utils." in kind.__module__]
    for kind in (*map(type, results), *errors):
        assert kind.__name__ in th.__all__
        assert getattr(th, kind.__name__) is kind


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            candidates = (
                path.with_suffix(".py") for path in (base, *(base / a.name for a in node.names))
            )
            yield from filter(Path.exists, candidates)


def test_no_files_import_each_other_in_a_circle():
    imports = {file: set(imported_by(file)) for file in ROOT.rglob("*.py")}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
