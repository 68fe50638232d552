"""The radix tree against a plain list of what was stored."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import workbench as wb
from tests.caching.toys import assert_holds, interrupted, toy
from tests.support import examples
from workbench.caching.prefix.eviction import EVICTIONS

ROOMY = 10**6
texts = st.lists(st.integers(0, 2), max_size=7)
budgets = st.just(ROOMY) | st.integers(0, 800)


def shared(a, b):
    return max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


class Tree(RuleBasedStateMachine):
    def __init__(self, kinds):
        super().__init__()
        self.model, self.kinds = toy(*kinds), kinds
        self.stored, self.marks, self.complete = [[]], [[]], True

    @initialize(budget=budgets, eviction=st.sampled_from(list(EVICTIONS)))
    def start(self, budget, eviction):
        self.cache = wb.PrefixCache(max_bytes=budget, eviction=eviction)
        self.complete = budget == ROOMY
        self.request(0, 0, list(range(8)), 3, [8, 9])  # Distinct tokens show a misplaced row.

    def related(self, pick, keep, ending):
        return self.stored[pick % len(self.stored)][:keep] + ending or [0]

    @rule(
        pick=st.integers(1, 9),
        keep=st.integers(0, 12),
        ending=texts,
        mark=st.integers(1, 9),
        reply=texts,
    )
    def request(self, pick, keep, ending, mark, reply):
        prompt = self.related(pick, keep, ending)
        present = self.paths()
        context, reuse = self.cache.resume(self.model, prompt)
        assert_holds(context, prompt[: reuse.reused])
        assert reuse.reused <= reuse.matched == max(shared(prompt, path) for path in present)
        if self.kinds == ("plain",):
            assert reuse.reused == min(reuse.matched, len(prompt) - 1)
        if self.complete:
            assert reuse.matched == max(shared(prompt, tokens) for tokens in self.stored)
            usable = [len(m) for m in self.marks if m == prompt[: min(len(m), len(prompt) - 1)]]
            assert reuse.reused >= max(usable)
        list(context.prefill(prompt[reuse.reused :], [mark]))
        assert context.logits.argmax() == prompt[-1]
        context.extend(reply)
        assert_holds(context, prompt + reply)
        self.cache.store(context)
        self.stored.append(prompt + reply)
        self.marks += [
            prompt[:n]
            for n in (mark, reuse.matched, len(prompt) - 1)
            if reuse.reused <= n < len(prompt)
        ]
        self.marks.append(prompt + reply)
        context.rewind(min(2, len(context)))  # What was stored is a copy.
        context.extend([9, 9, 9])

    @rule(budget=st.integers(0, 800) | st.just(ROOMY))
    def change_the_budget(self, budget):
        self.cache.max_bytes = budget
        self.complete &= budget == ROOMY

    @rule(pick=st.integers(1, 9), keep=st.integers(0, 12), ending=texts, line=st.integers(0, 600))
    def interrupt_a_store(self, pick, keep, ending, line):
        context = wb.Context(self.model)
        list(context.prefill(self.related(pick, keep, ending), [2]))
        with interrupted(line, ["caching/prefix", "caching/radix"]) as struck:
            self.cache.store(context)
        self.stored.append(context.tokens)
        self.complete &= not struck

    def teardown(self):
        for tokens in self.stored[1:]:
            context, reuse = self.cache.resume(self.model, [*tokens, 15])
            assert_holds(context, [*tokens, 15][: reuse.reused])

    def paths(self):
        paths = {None: []}
        for node in self.cache.nodes():
            assert node.start == len(paths[node.parent])
            paths[node.id] = paths[node.parent] + list(node.tokens)
        return list(paths.values())

    @invariant()
    def holds_each_stored_token_once_within_its_budget(self):
        nodes = self.cache.nodes()
        assert self.cache.nbytes == sum(node.nbytes for node in nodes) <= self.cache.max_bytes
        prefixes = {tuple(tokens[: n + 1]) for tokens in self.stored for n in range(len(tokens))}
        assert {tuple(path) for path in self.paths() if path} <= prefixes
        if self.complete:
            row_bytes = sum(node.nbytes - node.checkpoint_bytes for node in nodes)
            assert row_bytes == 8 * len(prefixes) * self.kinds.count("plain")


@pytest.mark.parametrize(
    "kinds", [("plain",), ("recurrent",), ("window", "plain"), ("plain", "recurrent")], ids="+".join
)
def test_the_tree_agrees_with_a_list(kinds):
    run_state_machine_as_test(
        lambda: Tree(kinds), settings=settings(max_examples=examples(10), stateful_step_count=15)
    )
