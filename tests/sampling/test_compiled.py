import inspect
import sys
from functools import partial
from importlib import import_module

import numba
import numpy as np
import pytest

import workbench as wb
from workbench.sampling.kernels import compiling

SOURCE = "def double(x):\n    return 2 * x\n"


@pytest.fixture
def build():
    compiling._say_once.cache_clear()
    return partial(compiling.build, partial(numba.njit, "int64(int64)"))


def test_only_real_compiling_of_ours_is_announced(build, tmp_path, capsys, monkeypatch):
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    double = import_module("doubling").double
    assert build(double)(2) == 4
    assert capsys.readouterr().err.count("Compiling") == 1
    compiling._say_once.cache_clear()
    assert build(double)(3) == numba.njit(double)(3) == 6
    assert not capsys.readouterr().err


def test_it_works_with_nowhere_to_keep_the_result(build, capsys):
    exec(compile(SOURCE, "no such file", "exec"), names := {"__name__": __name__})
    assert build(names["double"])(2) == 4
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_an_interrupt_at_any_python_call_of_a_step_stays_an_interrupt():
    sampler = wb.Sampler(top_k=20, top_p=0.9, repeat_penalty=1.1, dry_multiplier=0.8)
    logits, state = np.linspace(0, 3, 256, dtype=np.float32), sampler.start([1, 2, 3, 1, 2])

    def step(interrupt_at):
        calls = []

        def on_call(frame, event, _):
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Closing one swallows errors.
                calls.append(frame.f_code.co_name)
                if len(calls) == interrupt_at:
                    raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            sampler.step(logits, state, 0)
        finally:
            sys.settrace(previous)
        return calls

    step(None)
    for place in range(len(step(None))):
        with pytest.raises(KeyboardInterrupt):
            step(place + 1)
