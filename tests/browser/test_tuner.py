"""The tuner and the static views in a real JupyterLab."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb

pytestmark = pytest.mark.browser

HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1> $x$ 🙂 שלום"
OPEN = """model = wb.tiny("llama")
trace = wb.generate(model, "Once", wb.Sampler(temperature=0.8, top_k=5), max_tokens=40, seed=0)
tuner = wb.tune(trace, model)
tuner"""


def tokens(output):
    return output.locator(".wb-text-b .wb-t")


def expect_mark(output, step, name):
    expect(tokens(output).nth(step)).to_have_class(re.compile(f"wb-{name}"))


def press(output, name):
    output.get_by_role("button", name=name, exact=True).click()


def test_slide_regenerate_and_compare(lab):
    output = lab.run(OPEN)
    processed = lab.value("model.tokens_processed")
    output.get_by_role("button", name="Pin as A").press("Enter")
    output.locator(".wb-setting-top_k .noUi-handle").focus()
    for _ in range(4):
        lab.page.keyboard.press("ArrowDown")
    lab.page.keyboard.press("x")  # In the notebook, that cuts the cell.
    lab.until("tuner.sampler.settings['top_k'] == 1")
    expect(output.locator(".wb-setting-top_k")).to_have_attribute("title", re.compile("How many"))
    at = lab.value("trace.replay(wb.Sampler(temperature=0.8, top_k=1)).diverges_at")
    expect(output.locator(".wb-verdict")).to_contain_text(f"step {at}:")
    expect(output.locator(".wb-export")).to_contain_text("top_k=1")
    expect_mark(output, at, "diverges")
    assert lab.value("model.tokens_processed") == processed

    press(output, "Regenerate from there")
    expect(output.locator(".wb-b .wb-side")).to_contain_text(f"parts at step {at}")
    lab.until("not tuner.busy")
    greedy = "wb.generate(model, 'Once', wb.Sampler(top_k=1), max_tokens=40).tokens"
    assert lab.value("tuner.trace.tokens") == lab.value(greedy)
    expect(output.locator(".wb-text-a .wb-t")).to_have_count(40)


def test_a_drag_ends_with_the_picture_of_where_it_was_let_go(lab):
    output = lab.run(OPEN)
    slider = output.locator(".wb-setting-temperature")
    slider.locator(".noUi-handle").hover()
    box = slider.bounding_box()
    lab.page.mouse.down()
    lab.page.mouse.move(box["x"] + box["width"], box["y"], steps=12)
    lab.page.mouse.up()
    hottest = lab.value("tuner.widget.chain.inputs['temperature'].max")
    expect(output.locator(".wb-funnel")).to_contain_text(f"temperature {hottest:g}")
    expect_mark(output, lab.value("tuner.diverges_at"), "diverges")
    assert output.locator(".wb-tuner").bounding_box()["height"] < 580  # A 768-pixel screen's room.


def test_click_arrows_search_and_branch(lab):
    output = lab.run(OPEN)
    tokens(output).nth(6).click()
    for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
        lab.page.keyboard.press(key)
    lab.until("tuner.step == 7")
    expect(output.locator(".wb-title")).to_contain_text("Step 7")
    expect_mark(output, 7, "selected")

    output.get_by_placeholder("Find any token").fill("Q")
    expect(output.locator(".wb-candidates .wb-note")).to_contain_text("'Q' started at rank")
    output.locator(".wb-chip").first.click()
    lab.until("tuner.trace is not trace and not tuner.busy")
    assert lab.value("tuner.trace.tokens[:8]") == lab.value("[*trace.tokens[:7], ord('Q')]")
    expect(tokens(output).nth(7)).to_have_text("Q")

    output.locator(".wb-branch").first.click()
    lab.until("tuner.trace is trace")
    expect(output.locator(".wb-text-b .wb-forced")).to_have_count(0)


def test_it_opens_on_the_selected_token_and_the_current_branch(lab):
    more = "for step in range(8): tuner.branch(65, 32 + step)\n"
    long = "long = wb.tune(wb.score(model, 'a', 'line\\n' * 12)); long.select(-1)\n"
    output = lab.run(OPEN.removesuffix("tuner") + more + long + "display(tuner, long)")
    for part, mark in ((output.first, ".wb-current"), (output.last, ".wb-selected")):
        part.locator(mark).wait_for(state="attached")
        part.evaluate("element => element.scrollIntoView()")
        expect(part.locator(mark)).to_be_in_viewport()


def test_the_chain_is_edited_and_a_preset_uploaded(lab):
    output = lab.run(OPEN)
    for count, name in enumerate(["min_p", "typical"], 3):
        output.locator(".wb-add select").select_option(label=name)
        expect(output.locator(".wb-stage")).to_have_count(count)
    output.get_by_title("Run min_p earlier").click()
    expect(output.locator(".wb-stage").nth(1)).to_contain_text("min_p")
    output.get_by_title("Remove typical").click()
    lab.until("[s.name for s in tuner.sampler.stages] == ['temperature', 'min_p', 'top_k']")
    with lab.page.expect_file_chooser() as chooser:
        output.locator(".wb-upload").click()
    chooser.value.set_files(lab.folder / "data/presets/balanced.Modelfile")
    lab.until("tuner.sampler == wb.load_preset('data/presets/balanced.Modelfile').sampler")


def test_stream_stop_and_errors(lab):
    output = lab.run(OPEN)
    prompt, limit = output.get_by_placeholder("Prompt"), output.get_by_label("tokens", exact=True)
    prompt.fill("")
    press(output, "Generate")
    expect(output.locator(".wb-error")).to_contain_text("empty")

    prompt.fill(HOSTILE)
    limit.fill("100000")
    limit.blur()
    lab.until("tuner.widget.prompt.value and tuner.widget.limit.value == 100_000")
    press(output, "Generate")
    expect(tokens(output).nth(140)).to_be_attached()
    assert lab.value("tuner.busy, len(wb.generate(model, 'a', max_tokens=3))") == (True, 3)
    press(output, "Stop")
    expect(output.locator(".wb-status")).to_contain_text("cancelled")
    expect(tokens(output)).to_have_count(lab.value("len(tuner.trace)"))
    assert lab.value("bytes(tuner.trace.prompt_tokens).decode()") == HOSTILE


def test_text_stays_text(lab):
    lab.run(f"scored = wb.score(wb.tiny('llama'), {HOSTILE!r}, {HOSTILE!r})")
    outputs = [lab.run(code) for code in ("scored", "scored[-12]", "wb.tune(scored)")]
    formula = lab.run("from IPython.display import HTML; HTML('$x$')")
    expect(formula.locator("mjx-container")).to_be_attached()  # So MathJax has had its chance.
    for output in outputs:
        expect(output).to_contain_text("$x$")
        expect(output.locator("mjx-container, img, script")).to_have_count(0)
    for output in outputs[::2]:
        assert output.locator(".wb-text").last.text_content().replace("◦", "") == HOSTILE
    assert lab.page.evaluate("window.hacked") is None


def test_running_a_cell_again_leaks_no_model_or_thread(lab):
    lab.run("import gc, threading, weakref; models = weakref.WeakSet()")
    code = "tuner = wb.tune(wb.tiny('llama')); models.add(tuner.model)\n"
    lab.run(code + "tuner.generate('a', max_tokens=100_000, wait=False); tuner")
    for _ in range(2):
        lab.rerun()
    lab.value("tuner.stop()")
    lab.until("not any(t.name == 'workbench-worker' for t in threading.enumerate())")
    assert lab.value("gc.collect(), len(models)")[1] == 1


def test_a_saved_notebook_keeps_colours_and_alternatives_with_no_kernel(lab):
    trace = wb.score(wb.tiny("llama"), "a", "one\ntwo")
    saved = nbformat.v4.new_output("display_data", {"text/html": str(trace._repr_html_())})
    cell = nbformat.v4.new_code_cell("trace", outputs=[saved])
    with lab.saved(nbformat.v4.new_notebook(cells=[cell])):
        output = lab.output(0)
        assert output.locator(".wb-text").inner_text() == "one↵\ntwo"
        expect(output.locator(".wb-t").first).not_to_have_css(
            "background-color", "rgba(0, 0, 0, 0)"
        )
        assert "step 0" in output.locator(".wb-t > span").first.get_attribute("title")
        assert "--wb-ink" not in output.inner_text()


def test_the_last_tokens_alternatives_are_not_clipped(lab):
    output = lab.run("wb.score(wb.tiny('llama'), 'a', 'line\\n' * 40)")
    last = output.locator(".wb-t").last
    last.hover()
    tip = last.locator("span").evaluate("""span => {
        const {content, top, height} = getComputedStyle(span, "::after");
        const frame = span.offsetParent;
        const fits = parseFloat(top) + parseFloat(height) <= frame.offsetHeight;
        return [content, frame.className, fits];
    }""")
    assert "step 199" in tip[0] and tip[1:] == ["wb-reader", True]
