from functools import partial
from importlib import import_module

import numba
import pytest

from workbench.sampling import compiled

SOURCE = "def double(x):\n    return 2 * x\n"


@pytest.fixture
def build():
    compiled._say_once.cache_clear()
    return partial(compiled.build, partial(numba.njit, "int64(int64)"))


def test_only_real_compiling_of_ours_is_announced(build, tmp_path, capsys, monkeypatch):
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    double = import_module("doubling").double
    assert build(double)(2) == 4
    assert capsys.readouterr().err.count("Compiling") == 1
    compiled._say_once.cache_clear()
    assert build(double)(3) == numba.njit(double)(3) == 6
    assert not capsys.readouterr().err


def test_it_works_with_nowhere_to_keep_the_result(build, capsys):
    exec(compile(SOURCE, "no such file", "exec"), names := {"__name__": __name__})
    assert build(names["double"])(2) == 4
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err
