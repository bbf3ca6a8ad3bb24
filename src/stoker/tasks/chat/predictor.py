"""Answers prompts: a file's in batches, or a conversation's as they come."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from stoker.errors import DataError, InputError
from stoker.hardware import Device, is_out_of_memory
from stoker.media.records import JSON_SUFFIXES, TABLE_SUFFIXES
from stoker.media.tables import text_lines
from stoker.seeding import Stream, generator
from stoker.spec import Section, Source
from stoker.tasks.chat.paths import path_for
from stoker.tasks.chat.rows import BadRow, Conversation, is_empty, parse
from stoker.tasks.chat.sampling import Answers
from stoker.tasks.chat.spec import ChatSpec
from stoker.tasks.chat.splits import open_records
from stoker.tasks.chat.store import conversations
from stoker.tasks.chat.template import Template, said
from stoker.tasks.protocol import Predictor

FILE_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".pq", ".txt")
SORTED_AT_A_TIME = 512
MOST_ROWS, MOST_PROMPT_TOKENS = 64, 16_384  # in a batch


class Options(Section):
    temperature: NonNegativeFloat = 0.0
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: NonNegativeInt = 0
    max_new_tokens: PositiveInt = 512
    system: str | None = None


@dataclass
class _Request:
    result: dict[str, Any]
    tokens: np.ndarray | None = None
    number: int = 0  # seeds its sampling


class ChatPredictor(Predictor):
    """Takes a prompt, a list of messages, a row in any training format, or the path of a file of rows."""

    def __init__(
        self, model: Any, template: Template, spec: ChatSpec, context: int | None, device: Device
    ) -> None:
        self._path, self._template, self._spec = path_for(model), template, spec
        self._context, self._device = context, device
        self._options, self._numbers = Options(), count()

    def configure(self, **options: Any) -> None:
        try:
            self._options = Options.model_validate(self._options.model_dump() | options)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = (
                "is no option"
                if problem["type"] == "extra_forbidden"
                else problem["msg"].removeprefix("Input ")
            )
            raise InputError(
                f"{problem['loc'][0]} {cause}. The options are: {', '.join(Options.model_fields)}."
            ) from None
        if "seed" in options:
            self._numbers = count()

    def is_several(self, inputs: Any) -> bool:
        is_messages = isinstance(inputs, list | tuple) and inputs[:1] and _is_message(inputs[0])
        return isinstance(inputs, Iterable) and not (isinstance(inputs, str | dict) or is_messages)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        before, is_several = self._options, self.is_several(inputs)
        try:
            self.configure(**options)
            results = self.predict_all(inputs if is_several else [inputs])
        finally:
            self._options = before
        return results if is_several or _is_file(inputs) else results[0]

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        requests = (request for given in inputs for request in self._requests(given))
        while window := list(islice(requests, SORTED_AT_A_TIME)):
            usable = sorted((one for one in window if one.tokens is not None), key=lambda one: -_length(one))
            while usable:
                size = max(1, min(MOST_ROWS, MOST_PROMPT_TOKENS // _length(usable[0])))
                self._answer(usable[:size])
                del usable[:size]
            yield from (request.result for request in window)

    def converse(self, lines: Iterable[str], write: Callable[[str], None]) -> None:
        messages: list[dict[str, Any]] = []
        for line in filter(None, map(str.strip, lines)):
            if line == "/new":
                messages.clear()
                continue
            messages.append(said("user", line))
            request = self._request(line, messages)
            while len(messages) > 1 and self._room(request) < min(
                self._options.max_new_tokens, _length(request)
            ):
                del messages[:2]  # the model forgets the oldest exchange
                request = self._request(line, messages)
            if request.tokens is None:
                raise InputError(f"That cannot be answered: {request.result['error']}.")
            shown = ""

            def show(tokens: list[int]) -> None:
                nonlocal shown
                # A character may take several tokens.
                text = self._template.decode(tokens).rstrip("\ufffd")
                write(text[len(shown) :])
                shown = text

            self._answer([request], show)
            write(request.result["output"][len(shown) :] + "\n")
            messages.append(said("assistant", request.result["output"]))

    def _requests(self, given: Any) -> Iterator[_Request]:
        if not _is_file(given):
            yield self._request(given, [said("user", given)] if isinstance(given, str) else given)
            return
        path = Path(given).expanduser()
        try:
            if path.suffix.lower() == ".txt":
                for line in filter(None, map(str.strip, text_lines(path))):
                    yield self._request(line, [said("user", line)])
                return
            if not path.exists():
                raise DataError(path, "no such file", "Check the path")
            data = self._spec.data
            records = open_records(Source(path=path), "val", data, needs_answer=False)
            for record, row in conversations(records, data.columns, needs_answer=False):
                request = self._request(f"{given}:{record.number}", row)
                if isinstance(row, Conversation) and request.tokens is not None:
                    question = next(
                        (one["content"] for one in row.messages[::-1] if one["role"] == "user"), row.text
                    )
                    request.result = {
                        "input": question,
                        "source": request.result.pop("input"),
                    } | request.result
                yield request
        except DataError as error:
            place = f"line {error.fault.line}: " if error.fault.line else ""
            yield _Request({"input": str(given), "error": f"{place}{error.fault.cause}. {error.fault.fix}"})

    def _request(self, shown: Any, row: Any) -> _Request:
        """A last answer in the row is not shown to the model. It comes back as `expected`."""
        result = {"input": shown}
        try:
            if isinstance(row, BadRow):
                raise row
            if not isinstance(row, Conversation):
                row = parse(list(row) if isinstance(row, tuple) else row, {}, needs_answer=False)
            messages = list(row.messages)
            if messages and messages[-1]["role"] == "assistant" and not is_empty(answer := messages.pop()):
                result["expected"] = answer["content"]
            if messages and self._options.system and messages[0]["role"] != "system":
                messages.insert(0, said("system", self._options.system))
            (tokens,) = self._template.encode([self._template.prompt(replace(row, messages=messages))])
        except BadRow as error:
            return _Request({"input": shown, "error": error.cause})
        if self._context and len(tokens) >= self._context:
            error_text = f"its {len(tokens):,} tokens leave no room in the model's {self._context:,}"
            return _Request({"input": shown, "error": error_text})
        return _Request(result, np.array(tokens, np.int32), next(self._numbers))

    def _room(self, request: _Request) -> int:
        if request.tokens is None:
            return -1
        return min(self._options.max_new_tokens, (self._context or 1 << 30) - len(request.tokens))

    def _answer(self, requests: list[_Request], on_token: Callable[[list[int]], None] | None = None) -> None:
        options = self._options
        generators = [generator(options.seed, Stream.SAMPLING, request.number) for request in requests]
        limits = list(map(self._room, requests))
        answers = Answers(
            limits, self._template.stop_ids, options.temperature, options.top_p, generators, on_token
        )
        try:
            with torch.no_grad(), self._device.autocast():
                self._path.generate([request.tokens for request in requests], answers)  # type: ignore[misc]
        except RuntimeError as error:
            if len(requests) == 1 or not is_out_of_memory(error):
                raise
        else:
            for request, tokens, stopped in zip(requests, answers.tokens, answers.stopped, strict=True):
                text, ending = self._template.decode(tokens), "stop" if stopped else "length"
                request.result |= {"output": text, "tokens": len(tokens), "finish": ending}
            return
        self._answer(requests[: len(requests) // 2])
        self._answer(requests[len(requests) // 2 :])


def _length(request: _Request) -> int:
    return 0 if request.tokens is None else len(request.tokens)


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and bool(item.keys() & {"role", "from", "human"})


def _is_file(given: Any) -> bool:
    """A word with a data file's suffix counts even if it is missing, so that a typo is not answered."""
    if isinstance(given, os.PathLike):
        return True
    is_named_so = isinstance(given, str) and given.lower().endswith(FILE_SUFFIXES)
    return is_named_so and (len(given.split()) == 1 or os.path.isfile(given))  # noqa: PTH113 (Path's raises)
