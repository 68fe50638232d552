"""The account of one lookup in a prefix cache."""

from dataclasses import dataclass

from workbench.display import Shown

_WHY = {
    "exact": "The whole prompt was stored",
    "extends": "The prompt continues a stored one",
    "diverged": "The prompt parts from every stored one at token {matched:,}",
    "evicted": "The prompt from token {matched:,} on had been stored, but was evicted",
    "too_large": "The prompt from token {matched:,} on did not fit the byte budget",
    "empty": "Nothing was stored yet",
    "other_model": "What is stored belongs to another model",
    "other_policy": "What is stored was made under another cache policy",
}


@dataclass(frozen=True)
class Reuse(Shown):
    """How much of a prompt a prefix cache served, and why not more.

    `matched` tokens were stored, and `reused` of them need no processing. It is fewer where a
    layer cannot trim and the nearest checkpoint lies earlier. Where the prompts part, `before` is
    the text that they share last, and `stored` and `new` are how each goes on.
    """

    reused: int
    prompt_length: int
    matched: int
    reason: str  # A key of _WHY.
    before: str = ""
    stored: str = ""
    new: str = ""
    observed: int = 0  # The prompt's last tokens, if a policy needs their attention.

    @property
    def why(self) -> str:
        """The reason as a sentence or two."""
        why = _WHY[self.reason].format(matched=self.matched) + "."
        if self.reused >= self.matched:
            return why
        if self.observed:
            return f"{why} The cache policy needs the attention of its last {self.observed:,}."
        if self.reused == self.prompt_length - 1:
            return f"{why} Its last token runs again, for the logits."
        nearest = f"the nearest checkpoint is at {self.reused:,}"
        if not self.reused:
            nearest = "no checkpoint lies before that"
        return f"{why} This cache cannot trim to {self.matched:,} tokens, and {nearest}."

    def __str__(self) -> str:
        summary = f"Reused {self.reused:,} of {self.prompt_length:,} prompt tokens. {self.why}"
        if self.reason != "diverged":
            return summary
        place = f"After {self.before!r}" if self.before else "At the start"
        return f"{summary} {place}, the cache has {self.stored!r} and the prompt {self.new!r}."
