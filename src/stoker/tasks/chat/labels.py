"""Turns conversations into tokens that know whether they are learnt, within a length."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from stoker.tasks.chat.rows import BadRow, Conversation, Message, trained_turns
from stoker.tasks.chat.template import Template

LEAST_PROMPT = 32  # tokens that an answer cannot push out
END_WEIGHT = 2  # a prompt's end, where the question and its options stand, keeps twice as much as its start


class Example(NamedTuple):
    tokens: np.ndarray
    trained: np.ndarray


class Turn(NamedTuple):
    """Tokenising starts afresh after a stop token, so each turn can be tokenised on its own."""

    after: str  # the stop token before it
    prompt: str
    answer: str


class Labeller:
    """`counts` gathers what had to be split, cut or left out."""

    def __init__(self, template: Template, max_length: int, only_last: bool) -> None:
        self._template, self._max_length, self._only_last = template, max_length, only_last
        self._marks = np.array([*template.marks, *template.stop_ids])
        self.counts: Counter[str] = Counter()

    def label(self, conversations: Sequence[Conversation]) -> list[list[Example] | BadRow]:
        """The examples of each conversation, or why there are none."""
        rendered = [self._rendered(self._weighted(conversation)) for conversation in conversations]
        encoded = self._encode([passage for row in rendered if isinstance(row, list) for passage in row])
        results: list[list[Example] | BadRow] = []
        for conversation, row in zip(conversations, rendered, strict=True):
            try:
                if isinstance(row, BadRow):
                    raise row
                examples = [next(encoded) for _ in row]
                self._review(conversation, row)
                results.append(self._fitted(conversation, examples))
            except BadRow as error:
                results.append(error)
        return results

    def _weighted(self, conversation: Conversation) -> Conversation:
        turns = set(trained_turns(conversation.messages, self._only_last))
        for number, message in enumerate(conversation.messages):
            message["weight"] = int(number in turns)
        return conversation

    def _rendered(self, conversation: Conversation) -> list[list[Turn]] | BadRow:
        """One passage, unless the template rewrites earlier turns, as those that drop reasoning do."""
        template = self._template
        if conversation.text is not None:
            text = template.opened(conversation.text).removeprefix(template.start)
            is_closed = text.rstrip().endswith(tuple(template.stops))
            end = template.tokenizer.eos_token or template.stops[0]
            return [[Turn("", template.start, text.rstrip() if is_closed else text + end)]]
        passages: list[list[Turn]] = []
        so_far = ""
        for number in trained_turns(conversation.messages):
            try:
                prompt, answer = template.turn(conversation.messages[: number + 1], conversation.tools)
            except BadRow as error:
                return error
            if so_far and prompt.startswith(so_far):
                stop = next(stop for stop in template.stops if so_far.endswith(stop))
                passages[-1].append(Turn(stop, prompt[len(so_far) :], answer))
            else:
                passages.append([Turn("", prompt, answer)])
            so_far = prompt + answer
        return passages

    def _encode(self, passages: list[list[Turn]]) -> Iterator[Example]:
        turns, encode = list(chain(*passages)), self._template.encode
        prompts = iter(encode([turn.after + turn.prompt for turn in turns]))
        wholes = iter(encode(["".join(turn) for turn in turns]))
        for passage in passages:
            tokens, trained = [], []
            for turn in passage:
                prompt, whole = next(prompts), next(wholes)
                # Inference would never see a token that spans both, so the prompt ends as it does there.
                answer = whole[len(prompt) :] if whole[: len(prompt)] == prompt else encode([turn.answer])[0]
                prompt = prompt[bool(turn.after) :]
                tokens += prompt + answer
                trained += [False] * len(prompt) + [True] * len(answer)
            yield Example(np.array(tokens, np.int32), np.array([False, *trained[1:]]))

    def _review(self, conversation: Conversation, passages: list[list[Turn]]) -> None:
        messages, counts = conversation.messages, self.counts
        counts["rewritten"] += len(passages) > 1
        counts.update(f"{kind}_as_text" for kind in self._template.lacks(messages, conversation.tools))
        counts["stops_in_text"] += any(
            stop in one["content"] for one in messages for stop in self._template.stops
        )
        answers = (turn.answer for turn in chain(*passages))
        pairs = zip(trained_turns(messages), answers, strict=False)
        counts["partly_shown"] += not all(_shows(answer, messages[number]) for number, answer in pairs)

    def _fitted(self, conversation: Conversation, examples: list[Example]) -> list[Example]:
        if all(len(example.tokens) <= self._max_length for example in examples):
            return examples
        if conversation.text is not None:
            self.counts["split"] += 1
            return list(self._windows(examples[0]))
        if not (halves := _halves(conversation)):
            return [self._cut(example) for example in examples]
        before, results = self.counts["split"], []
        for half in halves:
            if isinstance(passages := self._rendered(half), BadRow):
                raise passages
            results += self._fitted(half, list(self._encode(passages)))
        self.counts["split"] = before + 1
        return results

    def _windows(self, text: Example) -> Iterator[Example]:
        """Each starts on the last token of the one before, so that every token is learnt once."""
        start = text.tokens[: bool(self._template.start)]
        body, size = text.tokens[len(start) :], self._max_length - len(start)
        for first in range(0, len(body) - 1, size - 1):
            tokens = np.concatenate([start, body[first : first + size]])
            yield Example(tokens, np.arange(len(tokens)) > (len(start) if first else 0))

    def _cut(self, example: Example) -> Example:
        """Takes the middles out of the longest prompts. What is near the template's marks goes last."""
        tokens, trained = example
        if len(tokens) <= self._max_length:
            return example
        prompt_length = int((~trained).sum())
        room = self._max_length - int(trained.sum())
        if room < min(prompt_length, LEAST_PROMPT, self._max_length // 8):
            room = self._max_length // 4  # the answer does not fit anyway
        places = np.arange(len(tokens))
        is_edge = trained | np.isin(tokens, self._marks)
        since = places - np.maximum.accumulate(np.where(is_edge, places, -1))
        until = np.minimum.accumulate(np.where(is_edge, places, len(tokens))[::-1])[::-1] - places
        depth = np.where(trained, -1, np.minimum(since * END_WEIGHT, until))
        dropped = max(0, prompt_length - room)
        kept = np.sort(np.argsort(-depth, kind="stable")[dropped:])
        overhang = kept[self._max_length :]
        self.counts.update(
            prompts_cut=int(dropped > 0),
            prompt_tokens_cut=dropped + int((~trained[overhang]).sum()),
            answers_cut=int(len(overhang) > 0),
            answer_tokens_cut=int(trained[overhang].sum()),
        )
        kept = kept[: np.flatnonzero(trained[kept[: self._max_length]])[-1] + 1]
        return Example(tokens[kept], trained[kept])


def _shows(answer: str, message: Message) -> bool:
    """Templates may respace an answer, or move its reasoning, so a few words of each part stand for it."""
    parts = [
        message.get("reasoning_content", ""),
        message.get("thinking", ""),
        *message["content"].split("</think>"),
    ]
    words = (word for part in parts for word in part.replace("<think>", " ").split()[:8])
    return all(word in answer for word in words)


def _halves(conversation: Conversation) -> list[Conversation]:
    """Two shorter conversations, cut before a user's message. Both keep the system prompt."""
    messages = conversation.messages
    turns = trained_turns(messages)
    starts = [
        number
        for number in range(1, turns[-1] if turns else 0)
        if messages[number]["role"] == "user" and messages[number - 1]["role"] == "assistant"
    ]
    if not starts:
        return []
    middle = starts[len(starts) // 2]
    system = [message for message in messages[:1] if message["role"] == "system"]
    return [
        Conversation(part, conversation.tools) for part in (messages[:middle], system + messages[middle:])
    ]
