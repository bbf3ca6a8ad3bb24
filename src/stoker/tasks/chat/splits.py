"""Reads a spec's sources into splits, and says what was found in them."""

import json
from collections import Counter
from functools import cached_property
from itertools import groupby, islice, pairwise

import numpy as np
import xxhash

from stoker.errors import DataError
from stoker.media.cache import Cache
from stoker.media.records import Records
from stoker.seeding import Stream, generator
from stoker.spec import Source, rounded
from stoker.tasks.chat.labels import Labeller
from stoker.tasks.chat.rows import Conversation, format_of
from stoker.tasks.chat.samples import ChatSamples, Part
from stoker.tasks.chat.spec import ChatData, ChatSpec
from stoker.tasks.chat.store import TokenStore, conversations
from stoker.tasks.chat.template import Template
from stoker.tasks.protocol import Data
from stoker.wording import counted

MOST_HELD_OUT = 1000
USUAL_HOLDOUT = 0.1
PERCENTILES = (50, 90, 99, 100)
CUTS = ("split", "prompts_cut", "prompt_tokens_cut", "answers_cut", "answer_tokens_cut")
SHOWN_TOKENS = 400


def open_records(source: Source, role: str, data: ChatData, needs_answer: bool = True) -> Records:
    return Records(source, role, lambda names: format_of(names, data.columns, needs_answer) is not None)


def first_rows(sources: list[Records], data: ChatData) -> list[Conversation]:
    rows = ((row for _, row in conversations(records, data.columns)) for records in sources)
    return [
        first for own in rows for first in islice((row for row in own if isinstance(row, Conversation)), 1)
    ]


class SplitReader:
    """Collects what it finds in `data`. `day` is the date that a template may tell."""

    def __init__(self, spec: ChatSpec, template: Template, packs: bool, day: str) -> None:
        assert spec.data.max_length
        self.data, self._spec, self._template, self._packs, self._day = Data(), spec, template, packs, day
        self._labeller = Labeller(template, spec.data.max_length, spec.data.turns == "last")
        self._cache, self._counts = Cache(spec.run.cache_gb), Counter[str]()

    def read_training(self, sources: list[Records]) -> ChatSamples:
        """Also holds out validation samples if the spec names none."""
        whole = ChatSamples(self._read(sources, self._spec.data.train), self._packs)
        self._template.lacking = {kind for kind in ("tools", "system") if self._counts[f"{kind}_as_text"]}
        return self._hold_out(whole) if self._spec.data.val is None and len(whole) else whole

    def read_scored(self, role: str) -> None:
        if sources := getattr(self._spec.data, role):
            parts = self._read([open_records(source, role, self._spec.data) for source in sources], sources)
            self.data.splits[role] = ChatSamples(
                parts, self._packs, self._spec.train.generations * (role == "val")
            )

    def review(self, train: ChatSamples) -> None:
        if not len(train):
            return
        lengths = dict(
            zip(("p50", "p90", "p99", "max"), np.percentile(train.lengths, PERCENTILES).tolist(), strict=True)
        )
        tokens, labels = int(train.lengths.sum()), int(train.index["labels"].sum())
        self.data.notes.append(
            f"Tokens {tokens:,} to train on, {labels:,} with a loss. An example has "
            "{p50:,.0f} at the median, {p90:,.0f} at 90%, {p99:,.0f} at 99% and {max:,.0f} at most.".format(
                **lengths
            )
        )
        self.data.findings = {
            "tokens": {"all": tokens, "supervised": labels},
            "lengths": lengths,
            "cut": {key: self._counts[key] for key in CUTS},
            "example": self._marked(train),
        }
        for role, word in (("val", "validation"), ("test", "test")):
            if isinstance(split := self.data.splits.get(role), ChatSamples):
                leaked = np.flatnonzero(np.isin(split.index["digest"], train.index["digest"]))
                if len(leaked):
                    self.data.warnings.append(
                        f"{len(leaked):,} of {len(split):,} {word} examples also occur in training, "
                        f"so scores will be too good. One is {split.name(leaked[0])}."
                    )

    def tell_what_changed(self) -> None:
        counts, limit = self._counts, f"data.max_length={self._spec.data.max_length}"

        def tell(where: list[str], key: str, noun: str, text: str) -> None:
            if counts[key]:
                where.append(text.replace("{count}", counted(counts[key], noun)))

        notes, warnings = self.data.notes, self.data.warnings
        tell(notes, "split", "row", f"Split {{count}} into shorter examples, for {limit}.")
        lost = counts["prompt_tokens_cut"], counts["answer_tokens_cut"]
        tell(
            warnings,
            "prompts_cut",
            "example",
            f"Cut {lost[0]:,} tokens from the prompts of {{count}}, for {limit}.",
        )
        tell(
            warnings,
            "answers_cut",
            "example",
            f"Cut {lost[1]:,} tokens from the answers of {{count}}, for {limit}.",
        )
        tell(
            notes,
            "rewritten",
            "row",
            "The template rewrites earlier turns, so in {count} each answer is learnt after its own prompt.",
        )
        tell(
            notes,
            "tools_as_text",
            "row",
            "The template has no tools, so in {count} they are written as text.",
        )
        tell(
            notes,
            "system_as_text",
            "row",
            "The template has no system prompt, so in {count} it opens the question.",
        )
        tell(
            warnings,
            "partly_shown",
            "row",
            "The template leaves out part of an answer, or its reasoning, in {count}.",
        )
        tell(
            warnings,
            "stops_in_text",
            "row",
            "In {count} the text holds a stop token, which ends a turn there.",
        )

    @cached_property
    def _recipe(self) -> str:
        tokenizer, data = self._template.tokenizer, self._spec.data
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else f"{type(tokenizer)} {sorted(tokenizer.get_vocab().items())}"
        source = json.dumps(tokenizer.chat_template)
        day = self._day if "strftime_now" in source else ""
        settings = [
            source,
            day,
            str(tokenizer.special_tokens_map),
            self._template.stop_ids,
            data.max_length,
            data.turns,
        ]
        return xxhash.xxh3_128_hexdigest(rules.encode() + json.dumps(settings).encode())

    def _read(self, opened: list[Records], sources: list[Source]) -> list[Part]:
        parts = []
        for records, source, rows in zip(opened, sources, self._limit(opened), strict=True):
            store = TokenStore(
                records, rows, self._spec.data.columns, self._labeller, self._recipe, self._cache
            )
            self.data.faults += store.faults
            self._counts += store.counts
            parts.append(Part(store, np.arange(len(store.index)), source.weight))
        return parts

    def _limit(self, opened: list[Records]) -> list[set[int] | None]:
        if not (limit := self._spec.data.limit):
            return [None] * len(opened)
        starts = np.cumsum([0, *(sum(1 for _ in records) for records in opened)])
        rows = generator(self._spec.train.seed, Stream.LIMIT).permutation(starts[-1])[:limit]
        return [
            set((rows[(start <= rows) & (rows < end)] - start).tolist()) for start, end in pairwise(starts)
        ]

    def _hold_out(self, whole: ChatSamples) -> ChatSamples:
        """Rows with the same first prompt, and the examples of one row, stay together."""
        spec, groups = self._spec, np.unique(whole.index["group"])
        if len(groups) < 2:
            raise DataError(
                spec.data.train[0], "too few prompts to hold any out", "Add more, or set data.val=none"
            )
        spec.data.fill(holdout=min(USUAL_HOLDOUT, rounded(MOST_HELD_OUT / len(groups))))
        count = min(max(1, round((spec.data.holdout or 0) * len(groups))), len(groups) - 1)
        held = np.isin(
            whole.index["group"], generator(spec.train.seed, Stream.HOLDOUT).permutation(groups)[:count]
        )
        masks = np.split(held, np.cumsum([len(part.positions) for part in whole.parts])[:-1])
        pairs = list(zip(whole.parts, masks, strict=True))
        validation = [Part(part.store, part.positions[mask], 1.0) for part, mask in pairs]
        self.data.splits["val"] = ChatSamples(validation, self._packs, spec.train.generations)
        self.data.notes.append(
            f"No data.val was given: holding out {held.sum():,} of the {len(held):,} examples "
            f"for validation, chosen by seed {spec.train.seed}."
        )
        return ChatSamples(
            [part._replace(positions=part.positions[~mask]) for part, mask in pairs], self._packs
        )

    def _marked(self, train: ChatSamples) -> str:
        """The first example that is short enough to read, or else the shortest."""
        is_short = train.lengths <= max(SHOWN_TOKENS, train.lengths.min())
        tokens, trained = train.example(int(is_short.argmax()))
        pieces, done, end = [], 0, 0
        for is_trained, run in groupby(trained):
            end += len(list(run))
            text = self._template.decode(tokens[:end])  # from the start, or a leading space would be lost
            pieces.append(f"⟦{text[done:]}⟧" if is_trained else text[done:])
            done = len(text)
        return "".join(pieces)
