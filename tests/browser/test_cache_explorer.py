import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

AWKWARD = "<script>window.ran = 1</script> $x$ 😀 שלום"


def press(output, *names):
    for name in names:
        output.get_by_role("button", name=name, exact=True).click()


def test_extend_fork_rewind_and_check(lab):
    output = lab.run("explorer = wb.explore_cache(); explorer")
    press(output, "Type it")
    lab.until("len(explorer.context) == 14")
    ring = output.locator(".wb-slots").first.locator("small")
    expect(ring).to_have_text(["8", "9", "10", "11", "12", "13", "6", "7"])
    press(output, "Fork", "Rewind")
    output.get_by_text("Dropped 3 of 14 tokens").wait_for()
    assert lab.value("[len(context) for context in explorer.contexts]") == [14, 11]
    press(output, "Check against a fresh pass")
    output.get_by_text("The caches agree").wait_for()
    output.get_by_label("Fork no.").select_option("1")
    lab.until("len(explorer.context) == 14")
    output.get_by_label("Tokens").fill("99")
    press(output, "Rewind")
    output.locator(".wb-error").get_by_text("from 0 to 14").wait_for()


def test_chat_turns_hit_and_the_budget_evicts(lab):
    output = lab.run("explorer = wb.explore_cache(wb.tiny('llama')); explorer")
    output.get_by_role("tab", name="Context").press("ArrowRight")
    lab.page.keyboard.press("Enter")
    press(output, "Send", "New chat")
    output.get_by_label("Message").fill(AWKWARD)
    press(output, "Send")
    output.locator(".wb-log").get_by_text("hit", exact=True).wait_for()
    expect(output.locator(".wb-turns .wb-prose").first).to_have_text(AWKWARD)
    assert lab.page.evaluate("window.ran") is None
    output.locator(".noUi-handle").press("Home")
    output.locator(".wb-log").get_by_text("evict", exact=True).first.wait_for()
    assert lab.value("explorer.prefix_cache.nbytes") <= 10_000
