import json
import os
from pathlib import Path

import bitsandbytes as bnb
import numpy as np
import peft
import pytest
import torch
from chat_helpers import (
    FAST,
    PLAIN,
    TINY_CHAT,
    WORDS,
    batch_of,
    built,
    byte_tokenizer,
    gradients,
    messages,
    prepared,
    write_jsonl,
    write_model,
    write_rows,
)
from helpers import assert_same_run, crash_at, last_state, losses, records, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

import stoker
from stoker.engine.loading import Share, divide, total_size
from stoker.engine.sharding import shardable
from stoker.nn import head
from stoker.nn.nf4 import NF4
from stoker.tasks.chat import attention, kv_cache
from stoker.tasks.chat.packing import as_tensors, pack
from stoker.tasks.chat.paths import path_for
from stoker.tasks.chat.sampling import Answers
from stoker.tasks.protocol import Unit


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short examples cross tiles and spans, and some tiles are computed again."""
    monkeypatch.setitem(attention.TILE, "cpu", 32)
    monkeypatch.setattr(attention, "MOST_KEPT_KEYS", 64)
    monkeypatch.setitem(head.LOGITS_AT_A_TIME, "cpu", 1)
    monkeypatch.setattr(kv_cache, "GROWTH", 4)


@pytest.fixture
def keys():
    data = {"data.train": write_rows("train.jsonl", 12), "data.val": write_rows("val.jsonl", 4, seed=1)}
    return TINY_CHAT | data | {"model.name": write_model("base"), "train.steps": 4, "run.dir": "run"}


def reference(task, model, base):
    """transformers' own model with the same weights, under PEFT where there is an adapter."""
    original = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    if not task.spec.model.lora:
        return original
    Path("adapter").mkdir()
    state = model.state_dict()
    task.save_model({name: state[name] for name in task.saved_names(model)}, Path("adapter"))
    return peft.PeftModel.from_pretrained(original, "adapter", is_trainable=True)


def loss_one_by_one(model, samples):
    total = 0
    for index in range(len(samples)):
        tokens, trained = (torch.tensor(array)[None] for array in samples.example(index))
        labels = tokens.long().masked_fill(~trained, -100)
        total += model(input_ids=tokens.long(), labels=labels).loss * trained.sum()
    return total


def assert_like_transformers(kind, keys):
    base = write_model("base", kind)
    task, data = prepared({"model.name": base, "data.train": write_rows("train.jsonl", 5, longest=24)} | keys)
    model, samples = built(task), data.splits["train"]
    loss = task.loss(model, batch_of(samples, range(5)))["tokens"]
    (loss / 100).backward()
    theirs = reference(task, model, base)
    expected = loss_one_by_one(theirs, samples)
    (expected / 100).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    renamed = {
        name.removeprefix("base_model.model.").replace(".default", ""): gradient
        for name, gradient in gradients(theirs).items()
    }
    torch.testing.assert_close(gradients(model), renamed, rtol=1e-3, atol=2e-5)
    with torch.no_grad():
        assert task.measure(model, batch_of(samples, range(5)))["loss"] == pytest.approx(
            expected.item(), rel=1e-5
        )
    return model, theirs.eval(), samples


@pytest.mark.parametrize("lora", [{}, "none"], ids=["lora", "full"])
@pytest.mark.parametrize("kind", [*FAST, *PLAIN])
def test_loss_gradients_and_greedy_answers_are_transformers_own(kind, lora, small_tiles):
    model, theirs, samples = assert_like_transformers(kind, {"model.lora": lora})
    assert type(path_for(model)).__name__ == ("FastPath" if kind in FAST else "PlainPath")
    assert not [
        name for name, weight in model.named_parameters() if "vision" in name and weight.requires_grad
    ]
    prompts = [prompt for prompt, _ in samples.openings(4)]
    answers = Answers([3, 12, 5, 12], stops=[])
    with torch.no_grad():
        path_for(model.eval()).generate(prompts, answers)
    for prompt, limit, tokens in zip(prompts, answers.limits, answers.tokens, strict=True):
        ids = torch.tensor(prompt)[None].long()
        expected = theirs.generate(input_ids=ids, max_new_tokens=limit, eos_token_id=[9999], pad_token_id=0)
        assert tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("kind", FAST)
def test_the_gpus_way_of_attending_is_transformers_own_too(kind, monkeypatch):
    monkeypatch.setattr(attention, "prefers_kernel", lambda _: True)
    assert_like_transformers(kind, {})


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_trained_token_rows_are_pefts_own(kind, small_tiles):
    model, *_ = assert_like_transformers(kind, {"model.train_tokens": ["<|im_end|>", "<|im_start|>"]})
    assert any("token_adapter" in name for name, _ in model.named_parameters())


@pytest.mark.parametrize(
    "changes",
    [{"model.lora": "none"}, {"model.quantize": "nf4"}, {"model.lora.targets": "v_proj,layers.1.mlp.*"}],
)
def test_an_example_is_the_same_packed_or_alone(changes, small_tiles):
    base = write_model("base", "mistral")
    task, data = prepared(
        {"model.name": base, "data.train": write_rows("train.jsonl", 6, longest=24)} | changes
    )
    model, samples = built(task), data.splits["train"]
    together = batch_of(samples, range(6))
    assert together["packing"].prefix > 0
    packed = task.loss(model, together)["tokens"]
    packed.backward()
    expected, alone = (
        gradients(model),
        [task.loss(model, batch_of(samples, [index]))["tokens"] for index in range(6)],
    )
    sum(alone).backward()
    torch.testing.assert_close(packed, sum(alone))
    torch.testing.assert_close(gradients(model), expected, rtol=1e-3, atol=1e-3)


@given(
    st.lists(st.integers(1, 150), min_size=1, max_size=5),
    st.integers(0, 140),
    st.none() | st.integers(1, 100),
    st.booleans(),
)
def test_packed_attention_is_each_examples_own(lengths, prefix, window, by_kernel):
    inputs = [np.array([0] * prefix + [number + 1] * length) for number, length in enumerate(lengths)]
    packing, arrays = pack(inputs)
    tensors = as_tensors(arrays)
    queries, keys, values = torch.randn(
        3, len(arrays["tokens"]), 2, 4, generator=torch.Generator().manual_seed(0)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "prefers_kernel", lambda _: by_kernel)
        attend = attention.PackedAttention(packing, tensors["positions"], tensors["owners"])
        output = attend(0, attention.Rule(0.5, window, None), queries, keys, values)
    for number, tokens in enumerate(inputs):
        own = packing.places(number)
        assert arrays["tokens"][own].tolist() == tokens.tolist()
        distance = torch.arange(len(own))[:, None] - torch.arange(len(own))
        scores = torch.einsum("qhd,khd->hqk", queries[own], keys[own]) * 0.5
        weights = scores.masked_fill((distance < 0) | (distance >= (window or 999)), -torch.inf).softmax(-1)
        torch.testing.assert_close(output[own], torch.einsum("hqk,khd->qhd", weights, values[own]))


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=40), st.integers(1, 4), st.integers(1, 3))
def test_passes_by_size_hold_each_unit_once_within_the_micro_batch(sizes, micro_batch, processes):
    units = [Unit(number, (number,), size) for number, size in enumerate(sizes)]
    shares = [divide(units, Share(micro_batch, rank, processes)) for rank in range(processes)]
    assert len({len(passes) for passes in shares}) == 1
    assert sorted(unit for passes in shares for part in passes for unit in part) == units
    assert all(total_size(part) <= micro_batch + 1e-9 for passes in shares for part in passes)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("setting", ["model.quantize=nf4", "model.lora=none"])
@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "qwen3_moe"])
def test_narrow_precisions_stay_near_fp32(kind, setting, precision, keys):
    keys |= {
        "model.name": write_model("other", kind),
        **dict([setting.split("=")]),
        "train.steps": 12,
        "train.lr": 1e-9,
    }
    stoker.train("chat", keys)
    narrow = stoker.train("chat", keys, {"run.precision": precision, "run.dir": "narrow"})
    assert losses("narrow") == pytest.approx(losses("run"), rel=0.01)
    norms = [[line["grad_norm"] for line in records(run)][-3:] for run in ("narrow", "run")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert narrow.summary["hardware"]["precision"] == precision


def test_nf4_is_bitsandbytes_own_with_double_quantisation():
    weight = torch.randn(192, 320, generator=torch.Generator().manual_seed(0))
    codes, state = bnb.functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    ours = NF4(weight, torch.device("cpu"))
    torch.testing.assert_close(ours.dense(torch.float32), bnb.functional.dequantize_4bit(codes, state))
    assert 8 * sum(part.nbytes for part in ours.parameters()) / weight.numel() == pytest.approx(
        4.127, abs=0.002
    )


def test_validating_a_4_bit_model_leaves_its_training_as_it_was(keys):
    keys |= {"model.quantize": "nf4", "run.precision": "bf16"}
    stoker.train("chat", keys, {"train.eval_every": 1})
    stoker.train("chat", keys, {"data.val": "none", "run.dir": "unvalidated"})
    assert records("run") == records("unvalidated")


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_the_reference_model_has_its_published_counts(quantize):
    LlamaConfig(vocab_size=79_458, intermediate_size=11_008, dtype="float16").save_pretrained("7b")
    byte_tokenizer().save_pretrained("7b")
    keys = {
        "model.name": "7b",
        "model.lora.rank": 128,
        "model.quantize": quantize,
        "data.train": write_rows("train.jsonl", 50),
    }
    result = stoker.check("chat", keys, gpus=2, gpu_memory=24)
    assert (result["trainable_parameters"], result["parameters"]) == (319_815_680, 7_447_007_232)
    assert result["ok"]
    assert "could not be sized" not in result["plan"]["reason"]


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "paged_adamw", "paged_adamw_8bit"])
def test_compact_optimizers_follow_adamw_and_resume_exactly(optimizer, keys):
    keys |= {"model.lora": "none", "train.lr": 1e-3, "run.checkpoint_every": 2, "train.steps": 6}
    stoker.train("chat", keys, {"run.dir": "adamw"})
    keys["train.optimizer"] = optimizer
    stoker.train("chat", keys, {"run.dir": "whole"})
    with crash_at(4):
        stoker.train("chat", keys)
    stoker.train("chat", keys)
    assert_same_run("whole", "run")
    assert losses("run") == pytest.approx(losses("adamw"), rel=0.01)
    assert (torch.uint8 in {tensor.dtype for tensor in last_state("run").values()}) == optimizer.endswith(
        "8bit"
    )
    with pytest.raises(stoker.InputError, match="cannot be sharded"):
        stoker.train("chat", keys, "run.strategy=fsdp")


@pytest.mark.parametrize(
    ("kind", "settings", "layout"),
    [
        ("qwen2", "model.lora=none", "run.strategy=fsdp"),
        ("gpt2", "model.quantize=nf4", "run.strategy=fsdp"),
        ("qwen3_moe", "model.lora=none", "run.strategy=zero2"),
        ("llama", "train.optimizer=paged_adamw_8bit", "run.strategy=ddp"),
    ],
)
def test_two_processes_compute_what_one_does(kind, settings, layout, keys):
    keys |= {"model.name": write_model("other", kind, dtype=torch.bfloat16), "train.batch_size": 3}
    one = stoker.train("chat", keys, settings, {"run.dir": "one"})
    train(keys, settings, "run.processes=2", layout, task="chat")
    assert losses("run") == pytest.approx(losses("one"), abs=1e-4)
    assert stoker.eval("run")["loss"] == pytest.approx(one.summary["best"]["loss"], abs=1e-4)


def test_only_trained_weights_are_sharded_beside_a_4_bit_base(keys):
    task, _ = prepared(keys | {"model.quantize": "nf4"})
    model = built(task)
    assert shardable(model) == {weight for weight in model.parameters() if weight.requires_grad}


def test_a_checkpoint_and_a_model_hold_only_the_adapter(keys):
    stoker.train("chat", keys)
    assert all(
        "lora_" in name for name in [*last_state("run"), *load_file("run/model/adapter_model.safetensors")]
    )


@pytest.mark.parametrize(
    "start",
    ["model.name=run", "model.adapter=run/model", "model.name=run model.lora=none", "model.adapter=theirs"],
)
def test_tuning_goes_on_from_an_adapter(start, keys):
    first = stoker.train(
        "chat",
        keys,
        {"train.lr": 0.01, "model.lora.rank": 4, "model.new_tokens": "apple" * ("theirs" not in start) or []},
    )
    peft.AutoPeftModelForCausalLM.from_pretrained("run/model").save_pretrained(
        "theirs", safe_serialization=False
    )
    second = stoker.train("chat", keys, start.split(), {"run.dir": "second"})
    assert second.summary["untuned"]["loss"] == pytest.approx(first.summary["best"]["loss"], abs=1e-4)
    assert stoker.eval("second")["loss"] == pytest.approx(second.summary["best"]["loss"], abs=1e-5)


def test_a_base_model_learns_to_stop_on_a_mark_that_it_never_knew(keys):
    tokenizer = byte_tokenizer(template=None, eos="<|endoftext|>", marks=())
    rows = write_jsonl("rows.jsonl", [{"messages": messages(word, "green stone")} for word in WORDS])
    keys |= {"model.name": write_model("other", tokenizer=tokenizer), "data.train": rows, "data.val": "none"}
    run = stoker.train("chat", keys, {"data.template": "chatml", "train.steps": 60, "train.lr": 0.01})
    assert run.read_spec({}).model.train_tokens == ["<|im_start|>", "<|im_end|>"]
    assert stoker.load(run)("apple") == {
        "input": "apple",
        "output": "green stone",
        "tokens": 2,
        "finish": "stop",
    } | {"tokens": len(tokenizer.encode("green stone"))}
    assert json.loads(Path("run/model/generation_config.json").read_text())["eos_token_id"] == [
        len(tokenizer) + 1,
        0,
    ]
    stoker.export(run, format="adapter", out="adapter")


def test_a_template_whose_stop_the_model_lacks_has_its_marks_trained(keys):
    task, _ = prepared(
        keys | {"model.name": write_model("other", tokenizer=byte_tokenizer(eos="<|endoftext|>"))}
    )
    assert task.spec.model.train_tokens == ["<|im_start|>", "<|im_end|>"]
    assert prepared(keys)[0].spec.model.train_tokens == []


def test_a_moved_base_can_be_named_and_a_changed_one_is_refused(keys):
    run = stoker.train("chat", keys)
    Path("base").rename("moved")
    with pytest.raises(stoker.InputError, match="base"):
        stoker.eval(run)
    assert stoker.eval(run, "model.name=moved")["loss"] == run.summary["best"]["loss"]
    write_model("base", initializer_range=0.1)
    with pytest.raises(stoker.InputError, match="not those that the adapter was trained on"):
        stoker.predict(run, "apple")


def test_a_models_own_code_runs_only_when_the_command_says_so(keys):
    Path("base/own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        "Path('ran').touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads(Path("base/config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(stoker.InputError, match="--trust"):
        stoker.train("chat", keys)
    assert not Path("ran").exists()
    train(keys, "--trust", task="chat", env=os.environ | {"HF_MODULES_CACHE": "modules"})
    Path("ran").unlink()
    with pytest.raises(stoker.InputError, match="--trust"):
        stoker.predict("run", "apple")
    Path("run/spec.yaml").write_text(Path("run/spec.yaml").read_text() + "  trust: true\n")
    with pytest.raises(stoker.InputError, match=r"a file cannot set run\.trust"):
        stoker.predict("run", "apple")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.lora.targets=q_prj", "Did you mean q_proj"),
        ("model.lora.rnak=4", "Did you mean model.lora.rank"),
        ("model.quantize=nf4 model.lora=none", "4-bit weights cannot be trained"),
        ("data.max_length=4096", "at most 2,048 tokens"),
        ("data.template=chatm", "one of model, plain"),
        ("data.template=missing.jinja", "no such file"),
        ("model.train_tokens=nothing", "is not a token"),
        ("model.adapter=base", "has no adapter_config.json"),
        ("model.name=no/such/folder", "cannot be loaded"),
    ],
)
def test_mistakes_are_told_before_a_run_is_made(setting, message, keys):
    with pytest.raises(stoker.InputError, match=message):
        stoker.train("chat", keys, setting.split())
    assert not Path("run").exists()


def test_other_lora_settings_are_another_run(keys):
    stoker.train("chat", keys, "model.lora.rank=4")
    assert stoker.train("chat", keys, "model.lora.rank=4", "train.steps=6").summary["steps"] == 6
    assert stoker.train("run", "train.steps=7").summary["steps"] == 7
    for other in ("model.lora.rank=8", "model.lora=none", "model.lora.rank=4 model.lora.alpha=1"):
        with pytest.raises(stoker.InputError, match="other settings"):
            stoker.train("chat", keys, "train.steps=7", other.split())


@pytest.mark.parametrize("start", ["model.lora=none", "model.adapter=first"])
def test_a_run_with_a_model_and_no_checkpoint_begins_again_where_it_first_did(start, keys):
    keys |= {"train.lr": 0.01, "train.eval_every": 2}
    stoker.train("chat", keys, "run.dir=first")
    stoker.train("chat", keys, start, "run.dir=whole")
    with crash_at(4):
        stoker.train("chat", keys, start)
    assert Path("run/model").is_dir() and not list(Path("run").glob("checkpoints/step-*"))
    stoker.train("chat", keys, start)
    assert_same_run("whole", "run")
