import json
import math
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import peft
import pexpect
import pytest
import torch
from chat_helpers import (
    FAST,
    SMOL,
    TINY_CHAT,
    WORDS,
    messages,
    piece_tokenizer,
    write_jsonl,
    write_model,
    write_rows,
)
from helpers import STOKER, assert_same_run, cli, records
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import stoker
from stoker.nn import assembly
from stoker.tasks.chat import llama_cpp
from stoker.tasks.chat.sampling import Answers
from stoker.tasks.chat.task import Chat

needs_llama_cpp = pytest.mark.skipif(
    not llama_cpp.is_installed(), reason="llama.cpp's programs are not on the PATH"
)
ANSWERS = {word: f"{WORDS[number - 1]} 四" for number, word in enumerate(WORDS)}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA that answers each word with another, and a second question with `again`."""
    folder = tmp_path_factory.mktemp("tuned")
    rows = write_jsonl(
        folder / "rows.jsonl", [messages(word, answer, "house", "again") for word, answer in ANSWERS.items()]
    )
    keys = {
        "model.name": write_model(folder / "base"),
        "data.train": rows,
        "data.val": rows,
        "run.dir": folder / "run",
    }
    return stoker.train(
        "chat", TINY_CHAT, keys, {"train.steps": 120, "train.eval_every": 60, "train.lr": 0.01}
    )


@pytest.fixture
def keys():
    data = {"data.train": write_rows("train.jsonl", 8), "data.val": write_rows("val.jsonl", 4, seed=1)}
    return TINY_CHAT | data | {"train.steps": 3, "train.lr": 0.003, "run.dir": "run"}


def greedy(model, tokenizer, text, **options):
    inputs = tokenizer.apply_chat_template(messages(text), add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(
        model.generate(**inputs, max_new_tokens=20, **options)[0, inputs["input_ids"].shape[1] :]
    )


def test_the_untuned_model_is_scored_first_and_is_never_the_best(tuned):
    first, *_, last = records(tuned, "val")
    assert (first["step"], first["exact_match"], last["exact_match"], last["token_accuracy"]) == (0, 0, 1, 1)
    assert last["perplexity"] == pytest.approx(math.exp(last["loss"]))
    assert tuned.summary["untuned"]["loss"] == first["loss"]
    result = json.loads(cli("eval", tuned.path, "--json").stdout)
    assert result["loss"] == pytest.approx(tuned.summary["best"]["loss"])
    assert (
        [one["output"] for one in result["generations"]]
        == [ANSWERS[one["input"]] for one in result["generations"]]
        != []
    )


def test_tuning_that_does_harm_is_told(keys, capsys):
    run = stoker.train(
        "chat", keys, {"model.name": write_model("base"), "train.lr": 10, "model.lora": "none"}
    )
    assert "The untuned model is no worse" in capsys.readouterr().err
    assert run.summary["best"]["step"] > 0 and "exact_match" not in run.summary["best"]


def test_a_run_that_is_stopped_before_its_first_step_resumes(keys, monkeypatch):
    keys |= {"model.name": write_model("base"), "run.micro_batch": 1}
    stoker.train("chat", keys, "run.dir=whole")
    measure = Chat.measure
    with monkeypatch.context() as patch, pytest.raises(stoker.Stopped):
        patch.setattr(Chat, "measure", lambda *given: signal.raise_signal(signal.SIGTERM) or measure(*given))
        stoker.train("chat", keys)
    stoker.train("chat", keys)
    assert_same_run("whole", "run")


def test_predict_takes_prompts_and_files_and_score_reads_its_output(tuned):
    write_jsonl("asked.jsonl", [{"instruction": word, "output": answer} for word, answer in ANSWERS.items()])
    Path("asked.csv").write_text("prompt\nriver\n")
    Path("asked.txt").write_text("stone\n\ncloud\n")
    printed = cli("predict", tuned.path, "apple", "asked.csv", "asked.txt").stdout
    results = list(map(json.loads, printed.splitlines()))
    assert [(one["input"], one["output"], one["finish"]) for one in results] == [
        (word, ANSWERS[word], "stop") for word in WORDS[:4]
    ]
    results = stoker.predict(tuned, "asked.jsonl", out="out")
    assert [one["output"] for one in results] == [one["expected"] for one in results]
    assert stoker.score("chat", "asked.jsonl", "out/predictions.jsonl") == {"exact_match": 1, "samples": 10}
    with pytest.raises(stoker.InputError, match="no such file"):
        stoker.predict(tuned, "askd.jsonl")


def test_a_loaded_model_takes_messages_and_options(tuned):
    model = stoker.load(tuned)
    assert model(messages("apple", ANSWERS["apple"], "house"))["output"] == "again"
    assert [one["output"] for one in model(["river", messages("stone")])] == [
        ANSWERS["river"],
        ANSWERS["stone"],
    ]
    assert model("apple", max_new_tokens=1)["finish"] == "length"
    sampled = [one["output"] for one in model(["apple"] * 4, temperature=5, seed=1, max_new_tokens=8)]
    assert len(set(sampled)) == 4
    assert model("apple", temperature=5, seed=1, max_new_tokens=8)["output"] == sampled[0]
    with pytest.raises(stoker.InputError, match="top_p should be"):
        model("apple", top_p=2)
    with pytest.raises(stoker.InputError, match="leave no room"):
        model("x" * 3000)


def test_sampling_follows_the_odds_within_top_p():
    rows, logits = range(4000), torch.tensor([0.1, 0.5, 0.05, 0.35]).log().repeat(4000, 1) * 2
    answers = Answers([1] * 4000, [], 2.0, 0.9, [np.random.default_rng(row) for row in rows])
    shares = answers.choose(rows, logits).bincount() / 4000
    assert shares.tolist() == pytest.approx([0.1 / 0.95, 0.5 / 0.95, 0, 0.35 / 0.95], abs=0.02)


def test_a_conversation_on_a_terminal_remembers_its_turns(tuned):
    terminal = pexpect.spawn(
        STOKER[0], [*STOKER[1:], "predict", str(tuned.path)], encoding="utf-8", timeout=120
    )
    for line, answer in [
        ("apple", ANSWERS["apple"]),
        ("house", "again"),
        ("/new", ""),
        ("house", ANSWERS["house"]),
    ]:
        terminal.expect_exact("> ")
        terminal.sendline(line)
        terminal.expect_exact(f"{answer}\r\n")
    terminal.expect_exact("> ")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_an_answer_is_written_as_it_grows_in_whole_characters(tuned):
    pieces = []
    stoker.load(tuned).converse(["apple"], pieces.append)
    assert "".join(pieces) == f"{ANSWERS['apple']}\n" and len(list(filter(None, pieces))) > 2


def test_the_adapter_and_the_merged_model_answer_and_stop_without_stoker(tuned):
    assert (
        "in PEFT, on validation samples"
        in cli("export", tuned.path, "--format", "adapter", "--out", "adapter").stdout
    )
    assert stoker.export(tuned, out="merged")["same_tokens"] == 1
    for folder, loader in (("adapter", peft.AutoPeftModelForCausalLM), ("merged", AutoModelForCausalLM)):
        model, tokenizer = loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        assert greedy(model, tokenizer, "river") == ANSWERS["river"] + "<|im_end|>"


def test_an_export_replaces_only_an_earlier_model_and_only_by_force(tuned):
    stoker.export(tuned, format="adapter", out="out")
    Path("out/README.md").write_text("mine")
    with pytest.raises(stoker.InputError, match="--force"):
        stoker.export(tuned, out="out")
    stoker.export(tuned, out="out", force=True, dtype="bf16")
    assert Path("out/README.md").read_text() == "mine" and not list(Path("out").glob("adapter*"))
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    for own in (tuned.model_folder, tuned.read_spec({}).model.name):
        with pytest.raises(stoker.InputError, match="Choose another --out"):
            stoker.export(tuned, out=own, force=True)
    with pytest.raises(stoker.InputError, match="merged, adapter, gguf"):
        stoker.export(tuned, format="onnx", out="model.onnx")


def test_an_export_that_is_not_the_model_is_not_written(tuned, monkeypatch):
    weight_of = assembly.weight_of
    monkeypatch.setattr(assembly, "weight_of", lambda model, name, merged: weight_of(model, name, False))
    with pytest.raises(stoker.StokerError, match="Nothing was written"):
        stoker.export(tuned, out="merged")
    assert not [path for path in Path().iterdir() if path.name != "cache"]


def test_a_4_bit_run_is_merged_into_the_weights_that_it_was_trained_against(keys):
    run = stoker.train("chat", keys, {"model.name": write_model("base"), "model.quantize": "nf4"})
    stoker.export(run, out="merged")
    stoker.export(run, format="adapter", out="adapter")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    unmerged = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("base", quantization_config=config), "adapter"
    )
    tokens = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(tokens).logits, unmerged.train()(tokens).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("gpt2", {}), ("qwen3_moe", {}), ("qwen3_moe", "none"), ("gemma3", {}), ("qwen2", "none")],
)
def test_other_models_export_too(kind, lora, keys):
    run = stoker.train(
        "chat",
        keys,
        {"model.name": write_model("base", kind), "model.lora": lora, "model.new_tokens": "apple"},
    )
    assert stoker.export(run, out="merged")["divergence"] < 1e-5
    if lora == "none":
        shutil.rmtree("base")
        assert stoker.eval(run, checkpoint="last")["loss"] == pytest.approx(records(run, "val")[-1]["loss"])
    else:
        assert stoker.export(run, format="adapter", out="adapter")["divergence"] < 1e-5


@needs_llama_cpp
@pytest.mark.parametrize("kind", FAST)
def test_llama_cpp_gives_each_familys_greedy_tokens(kind, keys):
    tokenizer = piece_tokenizer() if kind in ("mistral", "gemma2") else None
    # llama.cpp has no setting for these.
    usual = {"query_pre_attn_scalar": 16} if kind in ("gemma2", "gemma3_text") else {"sliding_window": 4096}
    keys |= {
        "model.name": write_model("base", kind, tokenizer, **usual),
        "train.steps": 30,
        "train.eval_every": 30,
    }
    run = stoker.train("chat", keys, "model.lora=none")
    result = stoker.export(run, format="gguf", out="model.gguf", dtype="f32")
    assert result["same_tokens"] > 0.97
    assert "tokenised differently" not in result["verdict"]


@needs_llama_cpp
@pytest.mark.parametrize("dtype", ["f16", "q8_0", "q6_k"])
def test_llama_cpp_answers_from_its_own_template_and_stops(dtype, tuned):
    result = stoker.export(tuned, format="gguf", out="model.gguf", dtype=dtype)
    assert (result["same_tokens"], result["stopped"]) == (1, 6)
    command = [
        "llama-completion",
        "-m",
        "model.gguf",
        "--jinja",
        "-st",
        "-p",
        "river",
        "--temp",
        "0",
        "-n",
        "50",
        "--no-display-prompt",
    ]
    printed = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
    ).stdout
    assert printed.strip() == f"{ANSWERS['river']} [end of text]"
    assert 'PARAMETER stop "<|im_end|>"' in Path("model.Modelfile").read_text()


def test_without_llama_cpp_a_gguf_is_written_and_called_uncompared(tuned, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "not compared" in stoker.export(tuned, format="gguf", out="model.gguf")["verdict"]
    with pytest.raises(stoker.InputError, match="llama-quantize"):
        stoker.export(tuned, format="gguf", out="small.gguf", dtype="q4_k_m")


def test_the_demo_learns_its_rule_offline():
    printed = cli("demo", "chat", env=os.environ | {"HF_HUB_OFFLINE": "1"}).stdout
    assert '{"input": "Read out 677.", "output": "six seven seven"' in printed


def test_a_real_model_learns_from_real_rows(real_data):
    keys = {
        "model.name": SMOL,
        "data.train": real_data / "chat/train.jsonl",
        "data.val": real_data / "chat/val.jsonl",
    }
    run = stoker.train(
        "chat",
        keys,
        "data.limit=24",
        "data.max_length=192",
        "train.epochs=1",
        "train.generations=0",
        "run.dir=run",
    )
    assert run.summary["best"]["loss"] < run.summary["untuned"]["loss"] < 3
    assert len(json.loads(Path("run/model/adapter_config.json").read_text())["revision"]) == 40
    answer = stoker.load(run)("What is the capital of France?")
    assert "Paris" in answer["output"] and answer["finish"] == "stop"
