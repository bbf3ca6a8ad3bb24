import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from stoker.hardware import choose_device
from stoker.spec_loader import load_spec
from stoker.tasks.chat.task import Chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_CHAT = {"run.device": "cpu", "run.precision": "fp32", "run.workers": 0, "train.generations": 1}
WORDS = "apple river stone cloud green seven house paper under quiet".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
FAST = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": {"sliding_window": 7},
    "qwen2": MIXED | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma2": MIXED
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "gemma3_text": MIXED | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
}
PLAIN = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mamba": {"state_size": 4},
    "gemma3": {},
}


def byte_tokenizer(template=CHATML, eos="<|im_end|>", marks=("<|im_start|>", "<|im_end|>")):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", *marks], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(["user assistant", *WORDS]), "\n\n"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=eos, pad_token=eos, chat_template=template
    )


def piece_tokenizer():
    """Like Llama 2's: a start token, a space before the first word, and bytes for what it does not know."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([" ".join([*WORDS, "Answer a"])], trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = {token: id for id, token in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def write_model(folder, kind="llama", tokenizer=None, dtype=torch.float32, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    ids = {
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": None,
    }
    settings = SIZES | ids | {"vocab_size": len(tokenizer)} | (FAST | PLAIN)[kind] | changes
    if kind == "gemma3":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
        for name, weight in model.named_parameters():
            if "norm" in name or name.endswith("proj.bias"):  # or a mistake in their use would not show
                weight.add_(torch.randn_like(weight) * 0.2)
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()


def messages(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path).absolute()


def write_rows(path, count, seed=0, longest=12):
    rng = np.random.default_rng(seed)

    def text():
        return " ".join(rng.choice(WORDS, rng.integers(longest // 2, longest)))

    return write_jsonl(
        path, [{"messages": messages(*(text() for _ in range(4 if row % 3 else 2)))} for row in range(count)]
    )


def prepared(keys):
    task = Chat(load_spec("chat", TINY_CHAT | {"data.val": "none"} | keys))
    return task, task.prepare()


def built(task, precision="fp32"):
    """With adapters that are not zero."""
    torch.manual_seed(0)
    model = task.build_model(initial_weights=True)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "token_adapter" in name:
            torch.nn.init.normal_(weight, std=0.05)
    task.tune(model, choose_device("cpu", precision))
    return model


def batch_of(samples, indices):
    return samples.batch(samples.units(np.array(indices), None), None).on(torch.device("cpu"))


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found
