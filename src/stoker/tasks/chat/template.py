"""Renders conversations with a chat template, for training and for use, and finds the answers in them."""

import copy
import json
import re
from collections.abc import Callable, Collection
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import InputError
from stoker.tasks.chat import preambles
from stoker.tasks.chat.rows import BadRow, Conversation, Message

Tools = list[dict[str, Any]] | None

# Words that stand for messages, to learn what a template puts around them.
SYSTEM, QUESTION, ANSWER, FOLLOW_UP, TOOL, ARGUMENT, RESULT = (f"Probe{letter}x7" for letter in "SQAFTGR")
CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Frame(NamedTuple):
    """The text that a template puts around messages."""

    opening: str  # before the first question, where there is no system prompt
    before_system: str
    after_system: str  # up to the first question
    after_question: str  # up to its answer
    after_last_question: str
    after_answer: str  # up to the next question


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Template:
    """What the tokenizer's template cannot express, such as tools or a system prompt, a preamble rewrites.

    `model_stops` end the model's own generation. `today` fixes the date for templates that tell it.
    """

    def __init__(self, tokenizer: Any, model_stops: Collection[int], today: datetime | None = None) -> None:
        self.tokenizer = tokenizer
        self._today = today
        self.start: str = tokenizer.bos_token if adds_bos(tokenizer) else ""
        self.lacking: set[str] = set()  # in the training data, so that the saved template must make up for it
        self.marks = {
            id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
        }
        self._in_parts = self._has_text_arguments = False
        self._takes_system = self._takes_tools = True
        exchange = [said("user", QUESTION), said("assistant", ANSWER)]
        self._in_parts = not self._shows(exchange, None, QUESTION, ANSWER)
        if not self._shows(exchange, None, QUESTION, ANSWER):
            raise InputError(
                f"The chat template does not render a question and its answer{self._complaint(exchange)}. "
                "Mend it, or set data.template=plain."
            )
        self._takes_system = self._shows([said("system", SYSTEM), *exchange], None, SYSTEM)
        self._takes_tools = self._find_how_tools_are_taken()

        whole, prompt = self.render(exchange, None), self.render(exchange[:1], None, opens_answer=True)
        # Reasoning models open their answer with a mark that the template leaves out of finished ones.
        self._opening = "" if whole.startswith(prompt) else self._unshared_end(prompt, whole)
        own = {*model_stops, tokenizer.eos_token_id} - {None}
        longer = self._try(lambda: self.render([*exchange, said("user", FOLLOW_UP)], None))
        closing = [
            id for id in self.encode([whole.rpartition(ANSWER)[2]])[0] if id in self.marks or id in own
        ]
        between = self.encode([longer.rpartition(ANSWER)[2].partition(FOLLOW_UP)[0]])[0]
        stops = (
            [id for id in closing if id in own]
            or closing
            or [id for id in between if id in own]
            or sorted(own)
        )
        if not stops:
            raise InputError("The tokenizer has no token that ends an answer. Set data.template=chatml.")
        self.stop_id = (
            stops[0] if closing or own.intersection(between) else tokenizer.eos_token_id or stops[0]
        )
        self.stop_ids: list[int] = [self.stop_id, *sorted(own - {self.stop_id})]
        self.stops: list[str] = [tokenizer.decode([id]) for id in self.stop_ids]

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The template has written any special tokens already."""
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def render(self, messages: list[Message], tools: Tools, opens_answer: bool = False) -> str:
        messages = [{key: value for key, value in one.items() if key != "weight"} for one in messages]
        if self._has_text_arguments:
            messages = [_arguments_as_text(message) for message in messages]
        try:
            source = self._preamble(self.lacks(messages, tools)) + self.tokenizer.get_chat_template(
                tools=tools
            )
            if (today := self._today) and "strftime_now" in source:
                source = CLOCK.sub(lambda call: _json(today.strftime(call[2])), source)
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=opens_answer,
                tokenize=False,
                chat_template=source,
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise BadRow(f"the chat template refuses it: {str(error)[:200].rstrip('.')}") from None

        # Text that another tool has rendered may bring its own.
        return text.removeprefix(self.start) if text.startswith(self.start * 2) else text

    def lacks(self, messages: list[Message], tools: Tools) -> set[str]:
        """What a preamble must write as text for this conversation."""
        has_tools = tools or any(one["role"] == "tool" or one.get("tool_calls") for one in messages)
        lacking = {"tools"} if has_tools and not self._takes_tools else set()
        has_system = (tools and lacking) or any(one["role"] == "system" for one in messages)
        return lacking | ({"system"} if has_system and not self._takes_system else set())

    def opened(self, text: str) -> str:
        return self.start + text.removeprefix(self.start)

    def prompt(self, conversation: Conversation) -> str:
        if conversation.text is not None:
            return self.opened(conversation.text)
        return self.render(conversation.messages, conversation.tools, opens_answer=True)

    def turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The prompt that inference would build for the last message, and its answer up to the stop token."""
        prompt, whole = self.render(messages[:-1], tools, opens_answer=True), self.render(messages, tools)
        content = messages[-1]["content"]
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        elif self._opening and whole.startswith(shared := prompt.removesuffix(self._opening)):
            answer = whole[len(shared) :]
            # Such an answer holds the reasoning that the prompt has opened.
            if content.lstrip().startswith(self._opening.strip()):
                answer = content.lstrip().removeprefix(self._opening.strip()).lstrip()
        else:
            # Some templates move the system prompt or the tools, depending on which message is the last.
            ending = prompt.removesuffix(self._opening)
            found = next((at + size for size in (64, 16) if (at := whole.rfind(ending[-size:])) >= 0), -1)
            answer = whole[found:] if found >= 0 else ""
            if not answer or content.strip() not in answer:
                answer = "" if messages[-1].get("tool_calls") else content
        if not answer.strip():
            raise BadRow("the chat template does not show its answer", "Mend the row, or set data.template")
        body, stop, rest = answer.rpartition(self.stops[0])
        if stop and not any(map(str.isalnum, self._without_marks(rest))):
            return prompt, body.removesuffix(stop) + stop
        is_closed = answer.rstrip().endswith(tuple(self.stops))
        return prompt, answer.rstrip() if is_closed else answer + self.stops[0]

    def frame(self) -> Frame:
        def around(messages: list[Message], *words: str) -> list[str]:
            text = self._try(lambda: self.render(messages, None, opens_answer=True))
            parts = re.split("|".join(words), text)
            return parts if len(parts) == len(words) + 1 else [""] * (len(words) + 1)

        first = said("user", QUESTION)
        opening, after_last = around([first], QUESTION)
        turns = [first, said("assistant", ANSWER), said("user", FOLLOW_UP)]
        _, after_question, after_answer, _ = around(turns, QUESTION, ANSWER, FOLLOW_UP)
        before_system, after_system, _ = around([said("system", SYSTEM), first], SYSTEM, QUESTION)
        return Frame(opening, before_system, after_system, after_question, after_last, after_answer)

    def question(self, prompt: Any) -> str:
        """The last message in these tokens, as far as the template's own text can be told from it."""
        frame = self.frame()
        text = self.decode(prompt).removesuffix(frame.after_last_question)
        if text.startswith(frame.opening) or not frame.after_system:
            return text.removeprefix(frame.opening)
        return text.rpartition(frame.after_system)[2]

    def opens_with_bos(self) -> bool:
        return bool(self.start) and self.frame().opening.startswith(self.start)

    def standalone_source(self) -> str:
        """For runtimes that take `eos_token` to be the stop token, which it need not be here."""
        own = self.tokenizer.eos_token
        preamble = "" if own in (None, self.stops[0]) else f"{{%- set eos_token = {_json(own)} %}}"
        return preamble + self.tokenizer.get_chat_template()

    def for_today(self) -> "Template":
        template = copy.copy(self)
        template._today = None
        return template

    def save(self, folder: Path) -> None:
        tokenizer, own = copy.copy(self.tokenizer), self.tokenizer.chat_template
        preamble = self._preamble(self.lacking) if self.lacking else ""
        is_one = isinstance(own, str)
        tokenizer.chat_template = preamble + own if is_one else {name: preamble + own[name] for name in own}
        # Several templates would otherwise go into a folder of their own.
        tokenizer.save_pretrained(folder, save_jinja_files=is_one)

    def marks_in_use(self) -> list[str]:
        exchanges = [said("system", SYSTEM), said("user", QUESTION), said("assistant", ANSWER)]
        text = self.render(exchanges, None) + self._try(lambda: self.render(*_tool_probe())) + self.stops[0]
        return [self.marks[id] for id in dict.fromkeys(self.encode([text])[0]) if id in self.marks]

    def _preamble(self, lacking: Collection[str]) -> str:
        return (
            preambles.TOOLS * ("tools" in lacking)
            + preambles.SYSTEM * ("system" in lacking)
            + preambles.PARTS * self._in_parts
        )

    def _without_marks(self, text: str) -> str:
        if not text.strip():
            return text
        return self.decode([id for id in self.encode([text])[0] if id not in self.marks])

    def _unshared_end(self, prompt: str, whole: str) -> str:
        """By tokens, so that two marks which begin alike are not cut in the middle."""
        ours, theirs = self.encode([prompt.rpartition(QUESTION)[2], whole.rpartition(QUESTION)[2]])
        shared = next(
            (at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0
        )
        end = self.decode(ours[shared:])
        while end and not prompt.endswith(end):
            end = end[1:]
        return end

    def _find_how_tools_are_taken(self) -> bool:
        for self._has_text_arguments in (False, True):
            if self._shows(*_tool_probe(), f"{TOOL}Description", ARGUMENT, RESULT):
                return True
        self._has_text_arguments = False
        return False

    def _shows(self, messages: list[Message], tools: Tools, *words: str) -> bool:
        text = self._try(lambda: self.render(messages, tools))
        return all(word in text for word in words)

    @staticmethod
    def _try(render: Callable[[], str]) -> str:
        try:
            return render()
        except BadRow:
            return ""

    def _complaint(self, messages: list[Message]) -> str:
        self._in_parts = False
        try:
            self.render(messages, None)
        except BadRow as error:
            return f" ({error.cause})"
        return ""


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def unknown_marks(source: str, tokenizer: Any) -> list[str]:
    """Those of a template's marks, such as <|im_end|>, that the tokenizer would take apart."""
    return [
        mark
        for mark in dict.fromkeys(re.findall(r"<\|\w+\|>", source))
        if mark not in tokenizer.get_added_vocab()
    ]


def _tool_probe() -> tuple[list[Message], Tools]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {
        "name": TOOL,
        "description": f"{TOOL}Description",
        "parameters": parameters | {"required": ["key"]},
    }
    call = {"id": "call00001", "type": "function", "function": {"name": TOOL, "arguments": {"key": ARGUMENT}}}
    messages = [
        said("user", QUESTION),
        said("assistant", "") | {"tool_calls": [call]},
        said("tool", RESULT) | {"name": TOOL, "tool_call_id": call["id"]},
        said("assistant", ANSWER),
    ]
    return messages, [{"type": "function", "function": function}]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
