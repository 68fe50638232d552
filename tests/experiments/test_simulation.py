import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.caching.toys import toy
from tests.support import ROOT
from workbench.caching.prefix.eviction import EVICTIONS

LOG = ROOT / "data/logs/chat-service.jsonl"
paths = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=25)


def write_log(folder, records):
    path = folder / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def mooncake(folder, requests):
    return write_log(folder, [{"input_length": 512 * len(r), "hash_ids": r} for r in requests])


def naive_hits(requests, blocks, policy):
    """Every held prefix in a dict; each eviction looks at all of them."""
    held, served = {}, []
    for now, request in enumerate(requests):
        prefixes = [tuple(request[: end + 1]) for end in range(len(request))]
        served.append(512 * sum(prefix in held for prefix in prefixes))
        for prefix in prefixes:
            if len(request) > blocks and prefix not in held and len(held) == blocks:
                break
            entry = held.setdefault(prefix, {"created": now, "hits": -1})
            entry.update(used=now, hits=entry["hits"] + 1)
        order = {"lru": ["used"], "lfu": ["hits", "used"], "fifo": ["created", "used"]}[policy]
        while len(held) > blocks:
            leaves = held.keys() - {prefix[:-1] for prefix in held} - set(prefixes)
            del held[min(leaves, key=lambda leaf: [held[leaf][key] for key in order])]
    return served


@given(paths, st.integers(0, 12), st.sampled_from(["lru", "lfu", "fifo"]))
def test_matches_a_naive_cache(tmp_path, requests, blocks, policy):
    result = wb.simulate(mooncake(tmp_path, requests), 512 * blocks, policy)
    assert result.served == naive_hits(requests, blocks, policy)
    assert result.peak_tokens <= 512 * blocks


@pytest.mark.parametrize("policy", EVICTIONS)
@pytest.mark.parametrize("blocks", [3, 8])
def test_matches_the_real_cache_while_each_request_adds_one_block(tmp_path, policy, blocks):
    """Then the real tree's nodes are blocks too. A block is two tokens of eight bytes."""
    cache, model = wb.PrefixCache(16 * blocks, policy), toy("plain")
    rng, requests, served = random.Random(0), [[0]], []
    for _ in range(120):
        tokens = [name for name in requests[-1] for _ in range(2)]
        context, reuse = cache.resume(model, tokens)
        context.extend(tokens[reuse.reused :])
        cache.store(context)
        cache.store(context)
        served.append(reuse.matched * 256)
        held = {None: []}
        for node in cache.nodes():
            held[node.id] = [*held[node.parent], node.tokens[0]]
        requests.append([*rng.choice(list(held.values())), rng.randrange(3)])
    assert "evict" in {event.kind for event in cache.log}
    assert wb.simulate(mooncake(tmp_path, requests[:-1]), 512 * blocks, policy).served == served


@given(paths, st.integers(0, 8))
def test_no_policy_beats_belady_on_equal_blocks(tmp_path, requests, blocks):
    rates = wb.simulate(mooncake(tmp_path, requests)).curve([512 * blocks]).iloc[0]
    assert rates["belady"] == rates.max()


def test_a_partial_block_counts_its_own_tokens(tmp_path):
    log = write_log(tmp_path, [{"input_length": 600, "hash_ids": [0, 1]}] * 2)
    assert wb.simulate(log).hit_rate == 0.5
    assert wb.simulate(log, 599).served == [0, 512]


def test_chats_reuse_earlier_turns_and_logged_replies(tmp_path):
    turns = ["a b", "c", "d e f"]
    roles = ["user", "assistant", "user"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    log = write_log(tmp_path, [{"messages": chat[:2]}, {"messages": chat}])
    assert wb.simulate(log).to_frame().to_numpy().tolist() == [[3, 0], [9, 5]]
    assert wb.simulate(log, encode=str.encode).served == [0, 6]


def test_requests_replay_in_order_of_time(tmp_path):
    records = [
        {"timestamp": 2, "input_length": 1024, "hash_ids": [0, 1]},
        {"timestamp": 1, "input_length": 512, "hash_ids": [0]},
    ]
    assert wb.simulate(write_log(tmp_path, records)).to_frame()["prompt_tokens"].tolist() == [
        512,
        1024,
    ]


@pytest.mark.parametrize("name", ["timestamp", "Started"])
def test_iso_times_order_requests_across_zones(tmp_path, name):
    times = {"c": "2025-01-01T09:30:00Z", "a": "2025-01-01T10:00:00+02:00", "b": "2025-01-01 09:00"}
    records = [{name: time, "prompt": "x " * (ord(key) - 96)} for key, time in times.items()]
    assert wb.simulate(write_log(tmp_path, records)).served == [0, 1, 2]


def test_a_missing_time_does_not_leave_a_log_shuffled(tmp_path):
    records = [{"prompt": "a"}, {"t": 1, "prompt": "a b"}, {"t": 2, "prompt": "a b c"}]
    assert wb.simulate(write_log(tmp_path, records)).served == [0, 1, 2]
    with pytest.raises(wb.WorkbenchError, match="3 has no t, and the log is out of order"):
        wb.simulate(write_log(tmp_path, records[::-1]))


@pytest.mark.parametrize("size", [1, 16, 64])
def test_the_block_size_follows_from_the_lengths(tmp_path, size):
    records = [{"input_length": size * len(ids), "hash_ids": ids} for ids in ([7, 8], [7, 9, 8])]
    assert wb.simulate(write_log(tmp_path, records)).served == [0, size]


def test_a_stated_block_size_allows_an_unhashed_tail(tmp_path):
    requests = [{"t": 0, "in": 25, "hash_ids": [1, 2]}] * 2
    wrapped = write_log(tmp_path, [{"block_size": 10, "requests": requests}])
    assert wb.simulate(wrapped).served == [0, 20]
    assert wb.simulate(write_log(tmp_path, requests), block_size=10).served == [0, 20]


@given(st.lists(st.tuples(st.text("ab", min_size=1), st.text("ab")), min_size=1, max_size=12))
def test_a_text_is_served_its_longest_prefix_in_any_earlier_one(tmp_path, calls):
    log = write_log(tmp_path, [{"input": prompt, "output": reply} for prompt, reply in calls])
    held, expected = {""}, []
    for prompt, reply in calls:
        expected.append(max(len(prefix) for prefix in held if prompt.startswith(prefix)))
        held |= {(prompt + reply)[: end + 1] for end in range(len(prompt + reply))}
    assert wb.simulate(log, encode=str.encode).served == expected


def test_a_table_is_a_log_if_it_has_prefixes(tmp_path):
    (log := tmp_path / "log.csv").write_text("input_length;hash_ids\n512;[1]\n600;[1, 2]\n")
    assert wb.simulate(log).served == [0, 512]
    log.write_text("Time,Tokens\n0,512\n1,600\n")
    with pytest.raises(wb.WorkbenchError, match=r"has time, tokens, so .* which prefixes"):
        wb.simulate(log)


def test_the_bundled_log_plots_a_line_for_each_policy():
    result = wb.simulate(LOG)
    lines = result.plot().axes[0].lines
    assert len(lines) == 5
    assert list(result.curve([1000], "lfu")) == ["lfu"]
    assert all(line.get_ydata()[-1] == pytest.approx(100 * result.hit_rate) for line in lines)
    assert f"{result.hit_rate:.1%}" in result._repr_html_()


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"input_length": 2000, "hash_ids": [0]}, {}, "4 blocks"),
        ({"hash_ids": [0]}, {}, "input_length"),
        ({"text": "hello"}, {}, "which prefixes"),
        ({"input": "128"}, {}, "not its length"),
        ({"prompt": "a", "timestamp": "01/02/2024"}, {}, "ISO form"),
        ({"input_length": 0, "hash_ids": []}, {}, "no prompt tokens"),
        ({"input_length": 5, "hash_ids": [0]}, {"policy": "beladi"}, "belady"),
        ({"input_length": 5, "hash_ids": [0]}, {"capacity_tokens": -1}, "capacity_tokens"),
    ],
)
def test_bad_input_is_named(tmp_path, record, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.simulate(write_log(tmp_path, [record]), **options)
