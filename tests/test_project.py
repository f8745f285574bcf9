"""The layout and the generated page."""

import ast

from scripts.recipe_reference import PAGE, reference
from tests.support import ROOT

# A folder imports only from the rows below its own.
ROWS = [
    {"cli"},
    {"run"},
    {"tasks", "training"},
    {"objectives", "evaluation"},
    {"networks", "data", "engines"},
    {"core", "cluster"},
    {"config"},
]


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    files = list((ROOT / "monge_dist").glob("*/**/*.py"))
    assert files
    for file in files:
        folder = file.relative_to(ROOT).parts[1]
        row = next(number for number, folders in enumerate(ROWS) if folder in folders)
        allowed = {folder}.union(*ROWS[row + 1 :])
        used = {name.split(".")[1] for name in imported_modules(file) if name.startswith("monge_dist.")}
        assert used <= allowed, file


def test_the_recipe_reference_is_current():
    assert PAGE.read_text() == reference()
