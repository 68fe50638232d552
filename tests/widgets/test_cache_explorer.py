import gc
import re
import threading
import weakref

import mlx.core as mx
import pytest

import workbench as wb
from tests.widgets import driving
from tests.widgets.driving import choose, fill, shown, value


def press(explorer, *names):
    driving.press(explorer, *names)
    explorer.wait()


def held_at(position):
    """An explorer whose model waits at a token, with the events for reaching and leaving it."""
    reached, released = threading.Event(), threading.Event()

    def rule(held):
        if held.newest == position:
            reached.set()
            released.wait()
        return held.positions >= 0

    return wb.explore_cache(wb.tiny("llama"), policy=rule), reached, released


def test_buttons_act_in_order_on_a_fork_of_the_users_context():
    mine = wb.Context(wb.tiny("llama_sliding"))
    mine.extend([65])
    explorer = wb.explore_cache(mine)
    press(explorer, "Extend", "Checkpoint", "Fork", "Predict", "Rewind")
    assert mine.tokens == [65]
    assert [bytes(c.tokens) for c in explorer.contexts] == [b"A the quick fox", b"A the quick f"]
    assert value(explorer, "Fork no.") == "2"
    choose(explorer, "Fork no.", "1")
    press(explorer, "Check against a fresh pass")
    assert "◆ 15" in shown(explorer) and "The caches agree" in shown(explorer)
    explorer.context.cache[1].keys[0, 0, 4] *= 2
    mx.eval(explorer.context.cache[1].keys)
    press(explorer, "Check against a fresh pass")
    assert "layer 1, head 0, position 4" in shown(explorer)


def test_stop_ends_typing_within_a_token_and_keeps_a_change_of_fork():
    explorer, reached, released = held_at(2)
    press(explorer, "Fork")
    driving.press(explorer, "Type it")
    assert reached.wait(120)
    choose(explorer, "Fork no.", "1")
    driving.press(explorer, "Predict", "Stop")
    released.set()
    explorer.wait()
    assert [len(context) for context in explorer.contexts] == [0, 3]
    assert value(explorer, "Fork no.") == "1" and explorer.context is explorer.contexts[0]


def test_a_stopped_message_comes_back_and_a_change_of_budget_stays():
    explorer, reached, released = held_at(2)
    driving.press(explorer, "Send")
    assert reached.wait(120)
    fill(explorer, "Budget, MB", "8.4")
    driving.send([c for c in driving.controls(explorer) if c["text"] == "Stop"][-1])
    released.set()
    explorer.wait()
    assert explorer.prefix_cache.max_bytes == 8_400_000
    assert explorer.messages or value(explorer, "Message") == "Why is the sky blue?"
    assert all(message["content"] for message in explorer.messages)


def test_a_long_extend_shows_its_progress():
    explorer, seen = wb.explore_cache(wb.tiny("llama")), []
    for pane in driving.panes(explorer):
        pane.observe(lambda change: seen.append(change.new), "html")
    fill(explorer, "Text", "a" * 1100)
    press(explorer, "Extend")
    assert len(set(re.findall(r"([\d,]+) of 1,100 tokens", "".join(seen)))) > 1


def test_a_lossy_cache_shows_its_evictions_and_its_distance_from_an_exact_one():
    model = wb.tiny("llama")
    explorer = wb.explore_cache(model, policy="window16+sinks4")
    press(explorer, *["Extend"] * 3, "Check against a fresh pass")
    assert explorer.context.inspect().evicted() == set(range(4, 26))
    assert re.search(r"<b>22</b> <span[^>]*>evicted", shown(explorer))
    gap = abs(wb.Context(model).extend(explorer.context.tokens) - explorer.context.logits).max()
    assert f"differ by up to {gap:.2g}" in shown(explorer)
    assert "fresh pass under window16+sinks4" in shown(explorer)


def test_slots_that_the_next_token_does_not_read_are_marked():
    explorer = wb.explore_cache()
    press(explorer, "Extend", "Rewind")
    assert "position 3, dead" in shown(explorer) and "position 4, dead" not in shown(explorer)


def test_the_transcript_keeps_every_turn_through_an_error_and_each_turn_extends_the_last():
    explorer = wb.explore_cache()
    for turn in ("first", "second", "third", ""):
        fill(explorer, "Message", turn)
        press(explorer, "Send")
    assert "message is empty" in shown(explorer) and ">first<" in shown(explorer)
    lookups = [event.detail for event in explorer.prefix_cache.log if event.kind == "hit"]
    assert lookups == ["The prompt continues a stored one."] * 2
    press(explorer, "Undo turn")
    assert (value(explorer, "Message"), len(explorer.messages)) == ("third", 4)


def test_without_a_tokenizer_ids_are_typed_and_errors_are_shown():
    explorer = wb.explore_cache(wb.Model(wb.tiny("llama").module))
    press(explorer, "Extend", "Send")
    assert explorer.context.tokens == [1, 2, 3]
    assert "has no tokenizer" in shown(explorer)


def test_an_edited_turn_hits_and_closing_frees_the_model():
    model = wb.tiny("llama")
    explorer, alive = wb.explore_cache(model), weakref.ref(model)
    fill(explorer, "Reply", "2")
    press(explorer, "Send", "Undo turn")
    press(explorer, "Send")
    assert len(explorer.messages) == 2
    assert [e.kind for e in explorer.prefix_cache.log if e.kind != "store"] == ["miss", "hit"]
    explorer.close()
    del model
    gc.collect()
    assert alive() is None
    with pytest.raises(wb.WorkbenchError, match="closed"):
        explorer.context  # noqa: B018
