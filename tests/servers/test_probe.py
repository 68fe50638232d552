"""The probe, on mocks whose faults are known."""

import pytest

import workbench as wb
from tests.servers.mock import serving
from workbench.cli import main


def probed(*arguments, told=None, max_requests=300, **faults):
    with serving(*arguments, **faults) as mock:
        server = wb.connect(mock.url, engine=told)
        report = wb.probe(server, max_requests=max_requests, progress=False)
    assert len(mock.requests) == report.requests <= max_requests
    return report


@pytest.mark.parametrize(
    ("engine", "ignored"),
    [
        ("vllm", []),
        ("llama.cpp", []),
        ("mlx-lm", []),
        ("transformers", ["presence_penalty", "frequency_penalty"]),
        ("ollama", ["logit_bias"]),
        ("ollama-mlx", ["logit_bias"]),
        ("ollama-go", ["logit_bias", "repeat_penalty", "presence_penalty", "frequency_penalty"]),
    ],
)
def test_a_server_that_does_not_name_its_engine_is_recognised(engine, ignored):
    report = probed(engine)
    assert (report.engine, report.ignored, report.defaults) == (engine, ignored, {})
    assert [finding.name for finding in report.amiss] == ignored
    assert report["dialect"].doubt < 0.01


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"])
def test_one_ignored_setting_is_found_alone(name):
    report = probed(owner="vllm", ignores=[name])
    assert (report.ignored, report.engine) == ([name], None)
    assert f"ignores {name}" in report["dialect"].evidence


def test_an_order_that_no_engine_has_fits_none():
    order = ["logit_bias", "penalties", "top_p", "temperature", "min_p", "top_k"]
    report = probed(order=order)
    assert (report["dialect"].answer, report.ignored) == ("none fits", [])
    assert report["temperature before top_p"].value is False
    assert report["temperature before min_p"].value is True


def test_history_and_defaults():
    defaults = {"temperature": 0.7, "top_k": 20, "min_p": 0.3}
    report = probed("mlx-lm", defaults=defaults)
    assert report.defaults == defaults | {"min_p": None}
    assert report["default window"].value == (14, 41)
    assert report["presence_penalty sees the prompt"].value is True
    assert probed("vllm")["presence_penalty sees the prompt"].value is False


@pytest.mark.parametrize(
    ("faults", "name"),
    [
        ({"seeded": False}, "one seed, one text"),
        ({"stale": True}, "warm prompt cache"),
        ({"crosstalk": True, "delay": 0.2}, "concurrent requests"),
    ],
)
def test_a_fault_of_seeds_or_caches_is_found(faults, name):
    assert probed(**faults)[name].amiss


def test_a_server_that_is_always_greedy_gets_no_credit_for_its_filters():
    report = probed(defaults={}, order=[wb.stages.top_k(top_k=1), *wb.Sampler("vllm")._entries])
    assert report["top_p"].answer == "could not tell"
    assert "temperature" in report.ignored


def test_a_server_with_a_fixed_seed_is_not_said_to_ignore_temperature():
    report = probed(own_seed=5)
    assert (report.ignored, report["draws vary"].amiss) == ([], True)


def test_a_default_that_the_server_does_not_state_is_not_given_as_exact():
    assert probed(defaults={"temperature": 0.71})["default temperature"].answer == "about 0.7"


def test_an_internal_error_costs_one_finding():
    with serving() as mock:
        mock.failure = lambda handler, body: (
            handler.reply(500, "Oops") if body.get("logit_bias") else mock.complete(handler, body)
        )
        report = wb.probe(wb.connect(mock.url), progress=False)
    assert (report["logit_bias"].answer, report["top_p"].answer) == ("could not tell", "honoured")


def test_what_the_budget_does_not_reach_is_left_open():
    report = probed(max_requests=40)
    assert (report.engine, report.ignored) == (None, [])
    assert report["warm prompt cache"].answer == "could not tell"


def test_the_command_says_its_cost_first_and_writes_a_page(capsys, tmp_path):
    with serving(ignores=["top_k"]) as mock:
        assert main(["probe", mock.url, "--html", str(tmp_path / "probe.html")]) == 0
    printed = capsys.readouterr()
    assert "at most 300 short requests" in printed.err
    assert "It accepts and ignores top_k." in printed.out
    assert "It accepts and ignores top_k." in (tmp_path / "probe.html").read_text()


def test_an_answer_in_an_unknown_shape_is_the_servers_fault():
    with pytest.raises(wb.WorkbenchError, match="gave an answer that cannot be read"):
        probed(told="mlx-lm", failure=lambda handler, body: handler.reply(200, {}))
