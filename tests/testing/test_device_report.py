import getpass
import socket

import pytest
from mlx_lm.models import llama

import workbench as wb
from workbench.cli import main
from workbench.testing import device_report


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(device_report, "_PHASE_SECONDS", 0.005)


def report_of(model):
    lines = []
    return device_report.check(model, lines.append), "\n".join(lines)


def test_the_command_passes_a_sound_model(capsys):
    assert main(["check", "tiny:gemma3_text", "--no-kernels"]) == 0
    report = capsys.readouterr().out
    assert report.count(" ok: ") == 5 and report.count("in mlx_lm") == 2


def test_a_layer_that_ignores_the_caches_offset_breaks_the_promises():
    module = wb.tiny().module
    for attention in (layer.self_attn for layer in module.layers):
        attention.rope = lambda x, offset=0, rope=attention.rope: rope(x)
    passed, report = report_of(wb.Model(module, kernels=False))
    assert not passed
    assert "A cache is invisible         FAILED: logits are off by" in report


def test_the_report_holds_nothing_private(tmp_path):
    class Failing(llama.MLP):
        def __call__(self, x):
            if x.shape[1] == 8:
                raise OSError(f"secret-project in {tmp_path}")
            return super().__call__(x)

    module = wb.tiny().module
    module.layers[0].mlp.__class__ = Failing
    passed, report = report_of(wb.Model(module, kernels=False, name="secret-project"))
    assert not passed and "FAILED: OSError at models/stock_pass.py" in report
    words = set(report.split())
    assert "secret" not in report and str(tmp_path) not in report
    assert not words & {socket.gethostname(), getpass.getuser()}
