"""The chat templates that `data.template` names."""

from typing import Any

from stoker.tasks.chat.template import adds_bos

PLAIN = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
NONE = (
    "{% for message in messages %}"
    "{{ message['content'] + {'system': '\\n\\n', 'assistant': eos_token}.get(message['role'], '') }}"
    "{% endfor %}"
)
FIREFLY = (
    "{{ bos_token if bos_token else '' }}"
    "{% for message in messages %}"
    "{{ '' if not loop.first and loop.previtem['role'] == 'system' else 'GAP' }}"
    "{{ message['content'] + ('\\n\\n' if message['role'] == 'system' else eos_token) }}"
    "{% endfor %}"
)


def builtin_template(name: str, tokenizer: Any) -> str:
    if name == "firefly":
        return FIREFLY.replace("GAP", _gap_after_a_mark(tokenizer))
    start = "{{ bos_token }}" if adds_bos(tokenizer) else ""
    return start + {"plain": PLAIN, "chatml": CHATML, "none": NONE}[name]


def _gap_after_a_mark(tokenizer: Any) -> str:
    """Firefly tokenised each utterance alone, where SentencePiece begins with a space of its own."""
    alone, spaced = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in ("Answer", f"{tokenizer.eos_token} Answer")
    )
    joined = tokenizer.encode(f"{tokenizer.eos_token}Answer", add_special_tokens=False)
    return " " if joined[1:] != alone == spaced[1:] else ""
