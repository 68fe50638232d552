import ast
import subprocess
import sys

import pytest

import workbench as wb
from tests.support import ROOT


@pytest.mark.parametrize("name", wb.__all__)
def test_each_public_name_exists_and_is_in_the_docs(name):
    assert getattr(wb, name).__doc__
    assert any(f"wb.{name}" in page.read_text() for page in (ROOT / "docs").glob("*.md"))


def test_views_are_imported_only_inside_display_hooks():
    for path in (ROOT / "workbench").glob("*/**/*.py"):
        if "views" not in path.parts:
            top_level = [ast.unparse(node) for node in ast.parse(path.read_text()).body]
            assert not [line for line in top_level if line.startswith("from workbench.views")], path


def test_the_command_line_loads_nothing_heavy_to_show_help():
    script = "import sys, workbench.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"mlx", "numba", "pandas", "matplotlib", "transformers", "scipy"} & set(loaded)
