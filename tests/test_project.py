"""The layout, the generated pages and the examples."""

import ast
import runpy

import numpy as np
import pytest
from PIL import Image

import monge_dist
from scripts import api_reference
from scripts.recipe_reference import PAGE, reference
from tests.support import ROOT

# A folder imports only from the rows below its own.
ROWS = [
    {"cli", "estimator"},
    {"api"},
    {"launch"},
    {"apps"},
    {"maps", "solvers"},
    {"problem", "training", "metrics"},
    {"distributions"},
    {"nn", "data", "pretrained", "engines"},
    {"core", "cluster"},
    {"config"},
]


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def parts_used(file):
    names = (name.split(".")[1] for name in imported_modules(file) if name.startswith("monge_dist."))
    return {"public" if name in monge_dist.__all__ else name for name in names}


def test_imports_point_one_way():
    files = [file for file in (ROOT / "monge_dist").rglob("*.py") if not file.name.startswith("__")]
    assert files
    for file in files:
        folder = file.relative_to(ROOT).parts[1].removesuffix(".py")
        row = next(number for number, folders in enumerate(ROWS) if folder in folders)
        assert parts_used(file) <= {folder, *["public"] * (folder == "apps")}.union(*ROWS[row + 1 :]), file


def test_the_applications_train_through_the_public_api():
    files = list(ROOT.glob("monge_dist/apps/*/training.py"))
    assert len(files) == 6
    for file in files:
        assert parts_used(file) <= {"public", "config", "apps"}, file


def test_the_recipe_reference_is_current():
    assert PAGE.read_text() == reference()


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.reference()


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_an_example_ends_in_a_picture(example, tmp_path, monkeypatch, request):
    if example.stem == "captions_to_pictures":
        request.getfixturevalue("openai_clip")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    assert np.asarray(Image.open(f"{example.stem}.png").convert("L")).std() > 10
