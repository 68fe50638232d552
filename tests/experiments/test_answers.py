import itertools
import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.experiments.scripted import scripted
from tests.support import examples
from tests.widgets.driving import shown
from workbench.experiments.analysis import selection
from workbench.experiments.analysis.answers import final_answer, right_answers

PAIR = wb.grid(top_k=[1, 2])
DIGITS = wb.Sampler.chain(wb.stage(lambda c, history: (c.ids >= ord("1")) & (c.ids <= ord("3"))))


@pytest.mark.parametrize(
    ("reply", "like", "found"),
    [
        ("She has 3 + 4 = 7.\n#### 1,250\n\nQuestion: 9 more", "5", "1250"),
        ("The answer is $1,250.00.", "5", "1250"),
        ("**Final Answer:** 18 dollars, for 9 eggs", "5", "18"),
        ("Answer:\n\n-$4.50", "5", "-4.5"),
        ("The answer is 3. No wait, the answer is 9 * 2 = 18. Check: 2", "5", "18"),
        ("The answer is 18, because 9 * 2 = 18 and 18 - 9 = 9.", "5", "18"),
        ("The answer is three.", "5", "3"),
        (r"So $\boxed{\$1{,}250}$ in 3 days.", "5", "1250"),
        (r"\boxed{\dfrac{1}{2}}", "5", "0.5"),
        (r"\boxed{-\frac{2}{6}}", "5", "-1/3"),
        (r"\boxed{2\frac{1}{2}}", "5", "2.5"),
        (r"\boxed{12 \text{ apples}}", "5", "12"),
        (r"\boxed{x = 4}", "5", "4"),
        (r"\boxed{2\sqrt{3}}", "5", r"2\sqrt{3}"),
        (r"\boxed{2 \sqrt{3}}", r"\pi", r"2\sqrt{3}"),
        ("<answer> 25% </answer> of 80", "5", "25"),
        ("#### Step 1: add 2 and 3\nThat makes 5.\n#### 2. Double it\nSo 10 in all.", "5", "10"),
        ("#### Final answer\n42", "5", "42"),
        ("10-3 leaves her with −7.", "5", "-7"),
        ("It is 10-3", "5", "3"),
        ("Take 1,2,3", "5", "3"),
        ("The area is 18 cm^2.", "5", "18"),
        (r"\boxed{18\,\text{cm}^2}", "5", "18"),
        ("It costs $1.5 million.", "5", "1500000"),
        ("The answer is twenty-one.", "5", "21"),
        ("The answer is twenty-one thousand.", "5", None),
        ("The answer is 2½.", "5", "2.5"),
        ("The answer is negative 5.", "5", "-5"),
        ("The answer is not 5, it is 7.", "5", "7"),
        ("Answer: She has 16 eggs. She eats 7. So she sells 9.", "5", "9"),
        ("Answer: 16 - 3 = 13 eggs. 13 - 4 = 9 are left.", "5", "9"),
        ("Here is the answer:\n1. Add 3 and 4.\n2. That gives 7.", "5", "7"),
        ("Answer: 18. That is 9 times 2.", "5", "18"),
        ("Final answer: She makes $18. That is 9 times 2.", "5", "18"),
        (r"The answer is $2\sqrt{3}$.", "5", r"2\sqrt{3}"),
        ("That makes 2^10.", "5", "2^10"),
        ("The answer is 3:30.", "5", "3:30"),
        (r"\boxed{3, 4}", "5", "3, 4"),
        (r"\boxed{2x}", "5", "2x"),
        (r"\boxed{\frac12}", "5", "0.5"),
        ("#### 18 dollars\n\nQuestion: Tom has 3", "5", "18"),
        ('{"steps": 3, "answer": 18, "confidence": 0.9}', "5", "18"),
        ('{"answer": "B"}', "A", "B"),
        ('{"final_answer": "St. Louis"}', "rome", "st. louis"),
        ("The answer is C (Paris).", "A", "C"),
        ("The statement is false.", "true", "false"),
        ("No one doubts it.", "yes", None),
        ("The answer is Paris, because it is.", "rome", "paris"),
        ("The answer is 1 250.", "5", "1250"),
        ("That makes 12\u00a0500\u00a0000.5 in all.", "5", "12500000.5"),
        (r"\boxed{1\,250}", "5", "1250"),
        ("#### 1 250", "5", "1250"),
        ("The answer is 2 500-ml bottles.", "5", "2"),
        ("The answer is 1.250.000", "5", "1.250.000"),
        ("The answer is 3,5.", "5", "3,5"),
        ("The answer is 2 and 1/2.", "5", "2.5"),
        ("The answer is 5 or 6. There were 3.", "5", "5 or 6"),
        ("She has 5 apples or 6 apples.", "5", "5 apples or 6 apples"),
        ("The answer is 5, 6, or 7.", "5", "5, 6, or 7"),
        ("The answer is x = 2 or x = -3.", "5", "2 or -3"),
        ("The answer is 5–6.", "5", "5-6"),
        ("It is between $5 and $6.", "5", "between $5 and $6"),
        ("The answer is five or six.", "5", None),
        ("The answer is 0.5 or 1/2.", "5", "0.5"),
        ("The answer is 25% or 1/4.", "5", "25"),
        ("The answer is 90 minutes or 1.5 hours.", "5", "90"),
        ("With 5 or 6 a box, it rose from 7 to 8.", "5", "8"),
        ("The answer is (A) or (B).", "A", None),
        ("Yes or no, who knows.", "yes", None),
        ("I cannot tell.", "5", None),
        ("", "5", None),
        ("9" * 5000, "5", None),
        ("The answer is (b).", "A", "B"),
        ("Answer: C. Paris", "A", "C"),
        ("A cat is no dog, so the correct option is D.", "A", "D"),
        ("B) four", "A", "B"),
        ("c", "A", "C"),
        (r"\boxed{\text{(E)}}", "A", "E"),
        ("I think the answer is a mammal.", "A", None),
        ("A. one\nB. two", "A", None),
        ("No, it is not.", "yes", "no"),
        ("Nobody knows.", "yes", None),
        ("The capital of France is Paris. It is large.", "rome", "paris"),
        ('The answer is "The Hague".', "rome", "hague"),
    ],
)
def test_final_answers_are_read_as_people_write_them(reply, like, found):
    assert final_answer(reply, like) == found


def test_a_reply_that_was_cut_off_has_an_answer_only_if_it_got_to_one():
    replies = ["First 3 + 4 = 7, then", "The code is 48213. The", "3 + 4 so the answer is 7. If 2"]
    assert [final_answer(reply, "5", cut_short=True) for reply in replies] == [None, "48213", "7"]


def test_right_answers_come_in_any_form():
    given = ["9 * 2 = <<9*2=18>>18\n#### 1,800", 3.0, 0, "(b)", True, r"so \boxed{0.50}.", 1e-7]
    assert right_answers(given) == ["1800", "3", "0", "B", "true", "0.5", "0.0000001"]


RUN = st.tuples(st.sampled_from(["7", "8", "9", "?"]), st.integers(1, 3), st.floats(1, 2))


@given(st.lists(RUN, min_size=1, max_size=7), st.data())
def test_choosing_among_k_equals_trying_every_subset(runs, data):
    k = data.draw(st.integers(1, len(runs)))

    def draw(prompt, variant, seed):
        fields = dict(zip(["answer", "surprise", "confidence"], runs[seed], strict=True))
        return fields | {"columns": {"expected": 7}}

    def vote(ballots):
        tally = Counter()
        for answer, weight in ballots:
            tally[answer] += weight * (answer != "?")
        top = [a for a in tally if tally[a] and math.isclose(tally[a], max(tally.values()))]
        return top.count("7") / max(len(top), 1)

    def best(subset, sign):
        top = max(sign * run[1] for run in subset)
        return np.mean([run[0] == "7" for run in subset if sign * run[1] == top])

    def confident(subset):
        return [(a, c) for a, _, c in sorted(subset, key=lambda run: -run[2])[: max(1, k // 2)]]

    definitions = {
        f"maj@{k}": lambda subset: vote((answer, 1) for answer, _, _ in subset),
        f"deepconf@{k}:50": lambda subset: vote(confident(subset)),
        f"best@{k}": lambda subset: best(subset, -1),
        f"best@{k}:reward": lambda subset: best(subset, 1),
        f"pass@{k}": lambda subset: any(answer == "7" for answer, _, _ in subset),
        "accuracy": lambda subset: np.mean([answer == "7" for answer, _, _ in subset]),
    }
    results = scripted(PAIR[0], draw, 1, len(runs)).score(reward=lambda run: run.surprise + 1)
    for name, chance in definitions.items():
        expected = np.mean([*map(chance, itertools.combinations(runs, k))])
        assert results.pivot(name).iloc[0, 0] == pytest.approx(expected), name


def test_a_vote_among_many_runs_is_near_its_exact_chance():
    from scipy.stats import hypergeom

    found = selection.vote(["7"] * 35 + ["8"] * 29, np.arange(64) < 35, 15)
    assert found == pytest.approx(hypergeom(64, 35, 15).sf(7), abs=0.024)


@given(st.lists(st.text("ab", max_size=4), min_size=1, max_size=6), st.data())
def test_shared_beginnings_are_counted_once(texts, data):
    k = data.draw(st.integers(1, len(texts)))
    subsets = itertools.combinations(texts, k)
    counts = [len({text[: n + 1] for text in s for n in range(len(text))}) for s in subsets]
    found = selection.distinct_positions([tuple(text.encode()) for text in texts], k)
    assert found == pytest.approx(np.mean(counts))


@pytest.fixture
def questions(tmp_path):
    rows = [
        {"Question": f"Tell me, is it {c}?", "answer": f"So.\n#### {n}"}
        for n, c in enumerate("xyz", 1)
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return wb.load_prompts(tmp_path / "q.jsonl", expected="answer")


def test_right_answers_go_from_a_file_through_a_sweep_into_its_store(questions, tmp_path):
    model, store = wb.tiny("llama"), tmp_path / "store"
    results = wb.sweep(model, questions[::-1], DIGITS, seeds=range(4), max_tokens=1, store=store)
    frame = results.to_frame()
    assert list(frame.expected[::4]) == ["3", "2", "1"]
    assert list(frame.accuracy) == list(frame.text == frame.expected)
    names = ["accuracy", "maj@3", "best@2", "tokens@2"]
    assert wb.load_sweep(store).summary(names).to_csv() == results.summary(names).to_csv()


def test_scaling_counts_the_positions_that_were_really_computed(questions):
    results = wb.sweep(wb.tiny("llama"), questions, DIGITS, seeds=range(6), max_tokens=4)
    points = results.scaling(["maj", "pass"])
    assert list(points.k.unique()) == [1, 2, 4, 6]
    assert 3 * points.tokens.max() == pytest.approx(results.work.computed)
    assert 3 * points.tokens.min() == pytest.approx(len("Tell me, is it ") + 3 * (2 + 3))
    lines = results.plot_scaling(["maj", "pass"]).axes[0].lines
    assert list(lines[0].get_xdata()) == list(points.tokens[::2])


def test_scores_and_a_users_reading_are_kept_and_never_mixed_with_others(questions, tmp_path):
    def sweep(seeds):
        store = tmp_path / "store"
        return wb.sweep(wb.tiny("llama"), questions, DIGITS, seeds=seeds, max_tokens=2, store=store)

    scored = sweep(range(2)).read_answers(lambda reply: reply[0]).score(n=lambda run: run.seed)
    assert list(scored.to_frame().final_answer) == [text[0] for text in scored.to_frame().text]
    pd.testing.assert_frame_equal(wb.load_sweep(tmp_path / "store").to_frame(), scored.to_frame())
    grown = sweep(range(3))
    table = wb.load_sweep(tmp_path / "store").summary(["n", "accuracy"])
    assert "For n and accuracy, 3 of 9 runs were never scored" in repr(table)
    for scorer, kept in [(lambda run: run.seed, 9), (lambda run: -run.seed, 6)]:
        grown.where(seed=[1, 2]).score(n=scorer)
        assert wb.load_sweep(tmp_path / "store").to_frame().n.count() == kept


def test_replies_without_an_answer_are_wrong_and_shown():
    def draw(prompt, variant, seed):
        return {"answer": ["It is 7.", "Hm.", "8"][prompt], "columns": {"expected": "7"}}

    results = scripted(PAIR, draw)
    table = results.summary(["accuracy", "unanswered"])
    assert list(table.to_frame().loc[0, ["accuracy", "unanswered"]]) == [1 / 3, 1 / 3]
    assert "2 of 6 replies have no final answer" in repr(table)
    assert set(results.where(final_answer=None).to_frame().answer) == {"Hm."}
    assert len(results.where(final_answer=8)) == 2


def test_a_scorer_may_still_be_called_accuracy():
    results = scripted(PAIR).score(accuracy=lambda run: True)
    assert results.summary(["accuracy", "pass@1"]).to_frame().accuracy[0] == 1


def test_a_clear_winner_is_confirmed_in_the_metrics_own_direction():
    results = scripted(PAIR, lambda p, v, s: {"distortion": p % 5 + 2 - v}, prompts=20)
    best = results.best("distortion")
    assert (best.sampler, best.settings, best.may_be_luck) == (PAIR[1], {"top_k": 2}, False)
    assert best.value == best.held_out == 3
    assert results.best("distortion", lower_is_better=False).sampler == PAIR[0]
    assert "top_k=2" in best._repr_html_()


def test_among_equal_settings_the_winner_is_called_lucky_and_its_held_out_value_is_fair():
    rng, grid = np.random.default_rng(0), wb.grid(top_k=range(1, 7))

    def winner():
        return scripted(grid, prompts=20).score(x=lambda run: rng.normal()).best("x")

    winners = [winner() for _ in range(examples(60))]
    assert np.mean([each.may_be_luck for each in winners]) >= 0.95
    assert "may be luck" in repr(next(each for each in winners if each.may_be_luck))
    assert abs(np.mean([w.held_out for w in winners])) < 0.12 < np.mean([w.value for w in winners])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maj@2", "more seeds"),
        ("maj@1:x", "colon"),
        ("best@1:x", "no scorer"),
        ("deepconf@1:0", "percentage"),
        ("deepconf@1", "new store"),
        ("acuracy", "'accuracy'"),
    ],
)
def test_bad_metrics_are_refused(name, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        scripted(PAIR, lambda *_: {"columns": {"expected": 1}}).summary(name)


def test_missing_or_conflicting_right_answers_are_refused(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="expected="):
        scripted(PAIR).summary("accuracy")
    (tmp_path / "q.csv").write_text("question;Answer\na;1\nb;\n")
    for expected, message in [("anwser", "'answer'"), ("answer", "line 3 has no right answer")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load_prompts(tmp_path / "q.csv", expected=expected)
    with pytest.raises(wb.WorkbenchError, match="Prompt 1: It repeats"):
        wb.sweep(wb.tiny("llama"), [{"prompt": "a", "expected": n} for n in (1, 2)])


def test_the_explorer_marks_each_reply_and_offers_the_prompts_columns():
    records = [{"prompt": c, "expected": n, "level": c} for n, c in enumerate("xy", 1)]
    explorer = wb.explore_sweep(
        wb.sweep(wb.tiny("llama"), records, DIGITS, seeds=range(8), max_tokens=1)
    )
    html = shown(explorer)
    explorer.close()
    assert "level=y" in html and "✓ 2" in html and ", expected 2" in html


@pytest.mark.parametrize("ban", [[], ["12", "331"]])
def test_confidence_is_the_lowest_mean_over_a_window_of_top_logprobs(questions, tmp_path, ban):
    options = {"seeds": [0, 1], "max_tokens": 24, "ban": ban, "store": tmp_path / "s"}
    results = wb.sweep(wb.tiny("llama"), questions[0], DIGITS, **options)
    logits = np.array([step.logits for step in results.trace(1)], float)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    by_token = -np.sort(logprobs)[:, -20:].mean(axis=1)
    loaded = wb.load_sweep(tmp_path / "s")
    expected = min(by_token[start : start + 16].mean() for start in range(9))
    assert loaded.rows[1].run.confidence == pytest.approx(expected, abs=1e-4)
    assert "deepconf" in set(loaded.scaling().method)
