import base64
import io
import re

import numpy as np
import pytest
from matplotlib.image import imread

import workbench as wb

AWKWARD = "<script>$x$ \u202e😀"


@pytest.fixture(scope="module")
def model():
    return wb.tiny("llama", num_key_value_heads=2)


def holding(model, text=AWKWARD, policy=None):
    context = wb.Context(model, policy=policy)
    if text:
        context.extend(model.encode_text(text))
    return context


def pictures(view):
    sources = re.findall(r'base64,([^"]+)', view._repr_html_())
    return [imread(io.BytesIO(base64.b64decode(source))) for source in sources]


@pytest.mark.parametrize("text", ["", "a", AWKWARD * 3])
@pytest.mark.parametrize(
    ("architecture", "policy"),
    [("gemma3_text", None), ("falcon_h1", "keynorm9"), ("mamba2", None)],
)
def test_every_view_draws_and_text_stays_text(architecture, policy, text):
    context = holding(wb.tiny(architecture), text, policy)
    table, prefix = context.inspect(), wb.PrefixCache()
    prefix.store(context)
    views = [table, table.slots(), table.norms(), table.state_norms(), prefix.inspect()]
    views += [wb.diff_caches(context), wb.diff_caches(context, holding(context.model, "b", policy))]
    for view in [*views, table.memory()] if text else views:
        markup = view._repr_html_()
        assert "wb-card" in markup and "<script" not in markup and "\u202e" not in markup


def test_a_heat_map_has_a_pixel_for_each_layer_head_and_position(model):
    context = holding(model, "abcdefgh")
    context.cache[1].keys[0, 0, 5] *= 50
    keys, values = pictures(context.inspect().norms())
    assert keys.shape == values.shape == (4, 8, 4)
    assert np.argwhere(keys[..., 3] == 1).tolist() == [[2, 5]]


def test_one_bad_position_survives_the_shrinking_of_a_long_map(model):
    context = holding(model, "ab" * 400)
    faulty = context.fork()
    faulty.cache[0].values[0, 1, 401] *= -1
    (picture,) = pictures(wb.diff_caches(context, faulty))
    assert picture.shape[1] < 800
    assert (picture[..., 3] > 0.5).sum() == 1


def test_a_torn_cache_is_flagged(model):
    cache = holding(model, "abc").cache
    cache[1].trim(1)
    assert "seen: 2, 3" in wb.inspect_cache(cache)._repr_html_()


def test_the_tree_draws_its_forks(model):
    prefix = wb.PrefixCache()
    for text in ("red fox", "red hen", "red fig"):
        prefix.store(holding(model, text))
    drawn = re.findall(
        r'wb-guide wb-(\w+)"|class="wb-edge"[^>]*>([^<]*)', prefix.inspect()._repr_html_()
    )
    words = " ".join(guide or text.strip() for guide, text in drawn)
    assert words in (
        "red fork f through fork ox through last ig last hen",
        "red fork hen last f blank fork ox blank last ig",
    )


def test_fidelity_shows_evictions_and_idle_policies(model):
    rule = wb.CachePolicy(keep=lambda held: held.positions > 1, label="<b>$\\bad$")
    fidelity = wb.cache_fidelity(model, AWKWARD, [rule, "window99"])
    markup = fidelity._repr_html_()
    assert "evicted 2 tokens" in markup and "never came into play" in markup
    assert "<script" not in markup and "<b>$" not in markup
    figure = fidelity.plot()
    figure.savefig(io.BytesIO())
    assert "window99 (not in play)" in [text.get_text() for text in figure.legends[0].texts]


def test_a_small_reuse_is_not_badged_as_a_hit(model):
    prefix = wb.PrefixCache()
    for prompt in ("The fox", "The" + "x" * 108):
        trace = wb.generate(model, prompt, max_tokens=1, prefix_cache=prefix)
    for html in (trace.reuse._repr_html_(), prefix.inspect()._repr_html_()):
        assert ">partial<" in html and "3 of 111" in html and ">hit<" not in html


def test_a_long_text_keeps_the_place_where_eviction_ends(model):
    markup = wb.cache_fidelity(model, "ab" * 320, ["window200"])._repr_html_()
    shares = re.findall(r"position (\d+): evicted from (\d+)%", markup)
    assert {("439", "100"), ("440", "0")} <= set(shares) and len(shares) < 300
