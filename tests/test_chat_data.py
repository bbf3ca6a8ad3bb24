import csv
import json
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl
from chat_helpers import (
    CHATML,
    SMOL,
    TINY_CHAT,
    WORDS,
    byte_tokenizer,
    messages,
    piece_tokenizer,
    prepared,
    write_jsonl,
    write_model,
    write_rows,
)
from helpers import cli, words
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import stoker
from stoker.tasks.chat.builtin_templates import builtin_template
from stoker.tasks.chat.labels import Labeller
from stoker.tasks.chat.rows import BadRow, parse
from stoker.tasks.chat.template import Template

PAIRS = [("What is 2+2?\nThink, then say.", 'It is "4", or 四.'), ("Capital of Ghana?", "Accra")]
SHAPES = {
    "firefly": lambda q, a: {"conversation_id": 1, "conversation": [{"human": q, "assistant": a}]},
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}],
        "tools": "[]",
    },
    "openai": lambda q, a: {"messages": messages(q, a), "prompt": "ignored"},
    "parts": lambda q, a: {"messages": messages([{"type": "text", "text": q}], a)},
    "bare": messages,
    "alpaca": lambda q, a: {
        "instruction": q.partition("\n")[0],
        "input": q.partition("\n")[2],
        "output": a,
        "text": "x",
    },
    "dolly": lambda q, a: {"Instruction": q, "context": "", "Response": a, "category": "qa"},
    "completion": lambda q, a: {"prompt": messages(q), "completion": messages(q, a)[1:]},
}
WEATHER = {
    "name": "weather",
    "description": "Looks outside.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}
CALL = {
    "id": "call_abc123XYZ456def",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Kumasi"}'},
}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "system", "content": "Sxs"},
        {"role": "user", "content": "Qone"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_abc123XYZ456def", "content": "Rres"},
        {"role": "assistant", "content": "Aone"},
        {"role": "user", "content": "Qtwo"},
        {"role": "assistant", "content": "Atwo"},
    ],
}
REAL_TEMPLATES = Path(trl.__file__).with_name("chat_templates")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"))


def runs(template, example):
    """The example's text, cut where the loss begins and ends."""
    edges = np.flatnonzero(np.diff(example.trained)) + 1
    return [template.decode(part) for part in np.split(example.tokens, edges)]


def read(base, path, **more):
    task, data = prepared(
        {"model.name": base, "data.train": path}
        | {key.replace("_", ".", 1): value for key, value in more.items()}
    )
    samples = data.splits["train"]
    return [runs(task._template, samples.example(index)) for index in range(len(samples))], data


def labelled(tokenizer, row, max_length=9999, only_last=False, stops=()):
    template = Template(tokenizer, stops)
    labeller = Labeller(template, max_length, only_last)
    (examples,) = labeller.label([parse(row, {})])
    if isinstance(examples, BadRow):
        raise examples
    return template, examples, labeller.counts


CLEAN = [[f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n", f"{a}<|im_end|>"] for q, a in PAIRS]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_format_gives_the_same_examples_in_every_kind_of_file(shape, base):
    rows = [SHAPES[shape](*pair) for pair in PAIRS]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    files = {
        "plain.jsonl": "\n".join(lines),
        "windows.JSONL": "\ufeff\r\n" + "\r\n\r\n".join(lines) + "\r\n",
        "lines.json": "\n".join(lines),
        "array.json": json.dumps(rows),
        "pretty.json": json.dumps(rows, indent=2),
        "pretty.jsonl": json.dumps(rows, indent=2),
    }
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8", newline="")
    if shape not in ("bare", "parts"):
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
        with Path("excel.csv").open("w", encoding="utf-8-sig", newline="") as file:
            cells = [
                [
                    cell.replace("\n", "\r\n") if isinstance(cell, str) else json.dumps(cell)
                    for cell in row.values()
                ]
                for row in rows
            ]
            csv.writer(file, delimiter=";").writerows(
                [["My examples"], [], list(map(str.upper, rows[0])), cells[0], [], cells[1]]
            )
        files |= dict.fromkeys(["rows.parquet", "excel.csv"])
    assert {name: read(base, name)[0] for name in files} == dict.fromkeys(files, CLEAN)


def test_any_table_is_read_through_a_column_map(base):
    write_jsonl(
        "qa.jsonl", [{"Question": q, "answer": a, "text": "other", "input": "other"} for q, a in PAIRS]
    )
    assert read(base, "qa.jsonl", data_columns={"prompt": "question", "response": "answer"})[0] == CLEAN
    Path("qa.csv").write_text("question,answer\nHi,Hello\n")
    with pytest.raises(stoker.InputError, match=r"line 2.*found: question, answer.*data\.columns\.prompt"):
        read(base, "qa.csv")
    with pytest.raises(stoker.InputError, match="no column query"):
        read(base, "qa.csv", data_columns={"prompt": "query", "response": "answer"})


def test_history_context_and_system_find_their_places(base):
    row = {"instruction": "Q", "context": "C", "response": 4, "system": "S", "history": [["H", "R"]]}
    assert read(base, write_jsonl("row.jsonl", [row]))[0] == [
        [
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nH<|im_end|>\n<|im_start|>assistant\n",
            "R<|im_end|>",
            "\n<|im_start|>user\nQ\n\nC<|im_end|>\n<|im_start|>assistant\n",
            "4<|im_end|>",
        ]
    ]


def test_raw_text_takes_no_template_unless_asked(base):
    path = write_jsonl(
        "raw.jsonl", [{"prompt": "Sky colour:", "completion": " blue"}, {"text": "a green stone"}]
    )
    assert read(base, path)[0] == [["Sky colour:", " blue<|im_end|>"], ["a", " green stone<|im_end|>"]]
    assert read(base, path, data_template="model")[0][0][0].startswith("<|im_start|>user\nSky colour:")


def test_preference_data_is_refused_by_name(base):
    with pytest.raises(stoker.InputError, match=r"line 1: this is preference data \(chosen and rejected\)"):
        read(base, write_jsonl("dpo.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}]))


def test_check_lists_every_bad_row_with_its_line_and_training_refuses_them(base):
    bad = {
        '{"messages": [': "not valid JSON",
        json.dumps({"messages": messages("Q", " ")}): "an answer is empty",
        json.dumps({"messages": messages("Q")}): "no answer",
        json.dumps({"messages": [{"role": "narrator", "content": "x"}]}): "'narrator' is unknown",
        json.dumps({"messages": messages([{"type": "image_url"}], "A")}): "only text",
        json.dumps({"messages": messages("Q", "A"), "label": False}): "KTO",
        json.dumps({"messages": messages("\ud83d", "A")}): "surrogate",
        json.dumps({"messages": messages(*"QA" * 1001)}): "more than 2,000 messages",
        "[" * 100_000: "nested too deeply",
        "7": "not an object",
    }
    Path("rows.jsonl").write_text("\n".join([json.dumps({"messages": messages("Q", "A")}), *bad]))
    keys = TINY_CHAT | {
        "model.name": base,
        "data.train": "rows.jsonl",
        "data.val": "none",
        "train.steps": 1,
        "run.dir": "run",
    }
    faults = json.loads(cli("check", "chat", *words(keys), "--json", status=2).stdout)["faults"]
    assert [fault["line"] for fault in faults] == list(range(2, 2 + len(bad)))
    assert all(cause in fault["cause"] for cause, fault in zip(bad.values(), faults, strict=True))
    with pytest.raises(stoker.InputError, match="10 samples cannot be used"):
        stoker.train("chat", keys)
    assert stoker.train("chat", keys, "data.skip_bad=true").summary["data"]["train"]["samples"] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("cut.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: its array is cut short"),
        ("comma.json", '[\n{"text": "a"},\n{"text" "b"}]', "line 3: not valid JSON"),
        ("quote.csv", 'instruction,output\n"a,b\nc,d\n', "line 2: unexpected end of data"),
        ("twice.csv", "instruction,output,Output\na,b,c\n", "two columns are called output"),
        ("notes.docx", "", "not a kind of file"),
    ],
)
def test_a_broken_file_is_told_by_its_line(name, text, message, base):
    Path(name).write_text(text)
    with pytest.raises(stoker.InputError, match=message):
        read(base, name)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from(["", "a", "user", "assistant", "function_call", "[]", "{}", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "messages",
                    "role",
                    "content",
                    "tool_calls",
                    "function",
                    "name",
                    "tools",
                    "type",
                    "history",
                    "instruction",
                    "output",
                    "prompt",
                    "completion",
                    "text",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@given(st.lists(JSON, min_size=20, max_size=20))
def test_any_row_is_parsed_or_refused_in_words(rows):
    for row in [
        *rows,
        *(
            {"messages": [*messages("Q"), {"role": "assistant", "tool_calls": row}], "tools": row}
            for row in rows
        ),
    ]:
        try:
            conversation = parse(row, {})
        except BadRow as error:
            assert error.cause
        else:
            assert conversation.text or all(
                isinstance(message["content"], str) for message in conversation.messages
            )


def test_only_the_last_turn_or_those_with_a_weight_are_learnt():
    row = {"messages": messages("Q1", "A1", "Q2", "A2", "Q3", "A3", "Q4")}
    template, (example,), _ = labelled(byte_tokenizer(), row, only_last=True)
    assert runs(template, example)[1::2] == ["A3<|im_end|>"]
    row["messages"][3]["weight"] = 0
    template, (example,), _ = labelled(byte_tokenizer(), row)
    assert runs(template, example)[1::2] == ["A1<|im_end|>", "A3<|im_end|>"]


def real_tokenizer(name):
    """A byte tokenizer that knows the marks of one of the templates that TRL ships."""
    source = (REAL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    marks = re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]+\]", source)
    tokenizer = byte_tokenizer(source, "<|endoftext|>", ["<s>", *dict.fromkeys(marks)])
    tokenizer.bos_token = "<s>"
    return tokenizer


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("llama3", "<|eot_id|>"),
        ("llama3_2", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen2_5_training", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("qwen3_5_think", "<|im_end|>"),
        ("gemma", "<end_of_turn>"),
        ("gemma3", "<end_of_turn>"),
        ("mistral", "<|endoftext|>"),
        ("mistral_7b_v0_3", "<|endoftext|>"),
        ("mistral_nemo", "<|endoftext|>"),
        ("phi3", "<|end|>"),
        ("deepseekv3", "<\uff5cend▁of▁sentence\uff5c>"),
        ("deepseek_r1_distill", "<\uff5cend▁of▁sentence\uff5c>"),
        ("glm4moe", "<|user|>"),
        ("smollm3", "<|im_end|>"),
        ("smolvlm", "<|endoftext|>"),
    ],
)
def test_with_real_templates_each_answer_follows_the_prompt_that_inference_builds(name, stop):
    tokenizer = real_tokenizer(name)
    template, examples, _ = labelled(tokenizer, WITH_TOOLS, stops=[tokenizer.convert_tokens_to_ids(stop)])
    assert template.stops[0] == stop
    seen = []
    for example in examples:
        parts = runs(template, example)
        seen += [("".join(parts[:number]), parts[number]) for number in range(1, len(parts), 2)]
    conversation = parse(WITH_TOOLS, {})
    for (prompt, answer), turn, word in zip(seen, (2, 4, 6), ("Kumasi", "Aone", "Atwo"), strict=True):
        assert prompt == template.render(conversation.messages[:turn], conversation.tools, opens_answer=True)
        assert word in answer
        assert answer.endswith(stop)
        assert not re.search("Sxs|Qone|Qtwo|Rres|Looks outside", answer)
    assert all(word in seen[-1][0] for word in ("Qone", "Rres", "Looks outside", "Aone"))


def test_reasoning_that_a_template_drops_from_earlier_turns_is_learnt_all_the_same():
    row = {"messages": messages("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")}
    for name in ("qwen3", "deepseek_r1_distill"):
        template, examples, counts = labelled(real_tokenizer(name), row)
        (first_prompt, first), (second_prompt, second) = (runs(template, example) for example in examples)
        assert "R1" in first and "R2" in second and "R1" not in second_prompt
        assert (first_prompt + first).count("<think>") == 1
        assert (counts["rewritten"], counts["partly_shown"]) == (1, 0)


def test_ids_are_the_tokenizers_own_rendering_with_one_start_token():
    tokenizer, row = piece_tokenizer(), messages("apple river", "green stone", "house", "paper")
    tokenizer.chat_template = builtin_template("plain", tokenizer)
    _, (example,), _ = labelled(tokenizer, row)
    whole = tokenizer.apply_chat_template(row)["input_ids"]
    assert example.tokens.tolist() == whole[: len(example.tokens)]
    assert (whole.count(tokenizer.bos_token_id), example.tokens[-1]) == (1, tokenizer.eos_token_id)


def test_a_token_never_spans_the_prompt_and_the_answer():
    tokenizer = byte_tokenizer()
    _, (example,), _ = labelled(tokenizer, messages("Q", "\n\nA"))
    prompt = tokenizer.apply_chat_template(messages("Q"), add_generation_prompt=True)["input_ids"]
    assert example.tokens[~example.trained].tolist() == prompt


def test_fireflys_layout_is_each_utterance_tokenised_alone():
    tokenizer, texts = piece_tokenizer(), ("apple river", "green stone", "house", "paper")
    tokenizer.chat_template = builtin_template("firefly", tokenizer)
    _, (example,), _ = labelled(tokenizer, messages(*texts))
    parts = [[*tokenizer.encode(text, add_special_tokens=False), 2] for text in texts]
    assert example.tokens.tolist() == [1, *(id for part in parts for id in part)]
    assert example.tokens[example.trained].tolist() == parts[1] + parts[3]


def test_a_users_template_is_used_and_cannot_run_code(base):
    path = write_jsonl("row.jsonl", [messages("Q", "A")])
    Path("own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}"
        "{{ '<|over|>' if m.role == 'assistant' else '? ' }}{% endfor %}"
    )
    assert read(base, path, data_template="own.jinja")[0] == [["Q? ", "A<|over|>"]]
    Path("own.jinja").write_text("{{ cycler.__init__.__globals__.os.system('touch ran') }}" + CHATML)
    with pytest.raises(stoker.InputError, match="unsafe"):
        read(base, path, data_template="own.jinja")
    assert not Path("ran").exists()


def test_a_template_that_tells_the_date_can_be_held_to_one():
    tokenizer = byte_tokenizer("{{ strftime_now('%Y') }}" + CHATML)
    template = Template(tokenizer, [], datetime(1999, 1, 1))
    assert template.render(messages("Q"), None).startswith("1999")
    assert template.for_today().render(messages("Q"), None).startswith(str(datetime.now().year))


def test_an_overlong_example_gives_up_the_middle_of_its_prompt():
    passage = "START " + "x" * 500 + " Which? A or B"
    template, (example,), counts = labelled(byte_tokenizer(), messages(passage, "y" * 20), max_length=80)
    prompt, answer = runs(template, example)
    assert (len(example.tokens), answer) == (80, "y" * 20 + "<|im_end|>")
    assert re.fullmatch(
        r"<\|im_start\|>user\nSTART x+ Which\? A or B<\|im_end\|>\n<\|im_start\|>assistant\n", prompt
    )
    assert (counts["prompts_cut"], counts["answers_cut"]) == (1, 0)


@given(
    st.lists(st.tuples(st.integers(1, 120), st.integers(1, 120)), min_size=1, max_size=6),
    st.integers(16, 200),
    st.booleans(),
)
def test_no_example_is_too_long_and_no_answer_token_goes_uncounted(sizes, max_length, only_last):
    row = messages(*(text for asked, answered in sizes for text in ("Q" * asked, "Z" * answered)))
    template, examples, counts = labelled(TOKENIZER, row, max_length, only_last)
    answers = [answered + 1 for _, answered in (sizes[-1:] if only_last else sizes)]
    assert all(
        len(example.tokens) <= max_length and example.trained[-1] and not example.trained[0]
        for example in examples
    )
    assert sum(example.trained.sum() for example in examples) + counts["answer_tokens_cut"] == sum(answers)
    stops = sum((example.tokens[example.trained] == template.stop_id).sum() for example in examples)
    assert stops == len(answers) - counts["answers_cut"]
    assert counts["answers_cut"] <= sum(answer > max_length * 7 / 8 for answer in answers)


TOKENIZER = byte_tokenizer()


@given(st.integers(1, 200), st.integers(8, 40), st.booleans())
def test_a_long_text_is_learnt_whole_in_windows(count, max_length, has_start):
    tokenizer, text = (PIECES if has_start else TOKENIZER), " ".join(np.resize(WORDS, count))
    template, examples, _ = labelled(tokenizer, {"text": text}, max_length)
    whole = template.encode([template.start + text + tokenizer.eos_token])[0]
    assert max(len(example.tokens) for example in examples) <= max_length
    assert [id for example in examples for id in example.tokens[example.trained]] == whole[1:]


PIECES = piece_tokenizer()
PIECES.chat_template = builtin_template("plain", PIECES)


def test_check_shows_an_example_the_lengths_and_what_was_cut(base):
    write_jsonl("rows.jsonl", [messages("Q\x1b[2J", "A"), messages("x" * 99, "B")])
    keys = TINY_CHAT | {
        "model.name": base,
        "data.train": "rows.jsonl",
        "data.val": "rows.jsonl",
        "data.max_length": 40,
    }
    printed = cli("check", "chat", *words(keys)).stdout
    assert "assistant\n  ⟦A<|im_end|>⟧" in printed and "\x1b" not in printed
    assert "40 at most" in printed and "from the prompts of 2 examples" in printed
    assert "2 of 2 validation examples also occur in training" in printed


def test_rows_are_tokenised_once_and_again_when_they_or_the_settings_change(base, monkeypatch):
    path, calls, label = write_rows("rows.jsonl", 5), [], Labeller.label
    monkeypatch.setattr(Labeller, "label", lambda self, rows: calls.append(1) or label(self, rows))
    first = read(base, path)[0]
    assert (read(base, path.rename("moved.jsonl"))[0], len(calls)) == (first, 1)
    assert read(base, "moved.jsonl", data_turns="last")[0] != first
    assert read(base, write_rows("moved.jsonl", 5, seed=1))[0] != first
    assert read(base, write_rows("other.jsonl", 5), run_cache_gb=0, data_max_length=999)[0] == first
    assert len(read(base, "moved.jsonl", data_limit=2)[0]) == 2


def test_a_holdout_keeps_the_answers_to_one_prompt_together(base):
    rows = [messages(f"Q{number // 3}", f"A{number}") for number in range(60)]
    task, data = prepared(
        {"model.name": base, "data.train": write_jsonl("rows.jsonl", rows), "data.val": None}
    )
    train, val = (
        {runs(task._template, split.example(index))[0] for index in range(len(split))}
        for split in data.splits.values()
    )
    assert (len(train), len(val), train & val) == (18, 2, set())


def test_the_samples_of_public_toolkits_are_read_whole(real_data):
    for file in sorted((real_data / "chat/formats").glob("*.json*")):
        task, data = prepared({"model.name": SMOL, "data.train": file, "data.max_length": 8192})
        samples, template = data.splits["train"], task._template
        assert (len(set(samples.index["row"])), data.faults) == (20, []), file
        answers = [
            answer for index in range(len(samples)) for answer in runs(template, samples.example(index))[1::2]
        ]
        assert all(answer.endswith("<|im_end|>") and "<|im_start|>" not in answer for answer in answers)
        assert sum("<tool_call>" in answer for answer in answers) == 28 * ("tools" in file.name)


def test_text_that_brings_its_own_marks_gets_no_second_ones():
    tokenizer = piece_tokenizer()
    tokenizer.chat_template = builtin_template("none", tokenizer)
    for row in ({"text": "<s>apple river</s>\n"}, {"prompt": "<s>apple", "completion": " river</s>"}):
        template, (example,), _ = labelled(tokenizer, row)
        assert template.decode(example.tokens) == "<s>apple river</s>"


def test_plain_text_leaves_a_chat_model_its_template(base):
    task, _ = prepared({"model.name": base, "data.train": write_jsonl("text.jsonl", [{"text": "a stone"}])})
    assert task._template.tokenizer.chat_template == CHATML


def test_parquet_adds_no_arguments_to_tool_calls(base):
    rows = [
        {
            "messages": [
                *messages("Q"),
                {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]},
            ]
        }
        for key in ("city", "ticker")
    ]
    pq.write_table(pa.Table.from_pylist(rows), "calls.parquet")
    assert read(base, "calls.parquet")[0] == read(base, write_jsonl("calls.jsonl", rows))[0]


def test_a_saved_template_renders_tools_and_a_system_prompt_as_training_did():
    tokenizer = real_tokenizer("gemma")
    keys = {
        "model.name": write_model("base", tokenizer=tokenizer),
        "data.train": write_jsonl("rows.jsonl", [WITH_TOOLS]),
    }
    task, data = prepared(keys)
    task._template.save(Path("saved"))
    row, tokens = parse(WITH_TOOLS, {}), data.splits["train"].example(0).tokens.tolist()
    rendered = AutoTokenizer.from_pretrained("saved").apply_chat_template(row.messages, tools=row.tools)
    assert rendered["input_ids"][: len(tokens)] == tokens
    assert task._template.tokenizer.chat_template == tokenizer.chat_template
