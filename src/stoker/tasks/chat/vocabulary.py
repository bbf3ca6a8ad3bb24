"""Settles a run's tokenizer, its template, and the tokens that the base model has never learnt."""

import copy
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.media.tables import text_lines
from stoker.nn.blueprint import Blueprint
from stoker.nn.pretrained import load_tokenizer, model_folder, saved_generation_config
from stoker.tasks.chat.builtin_templates import builtin_template
from stoker.tasks.chat.rows import Conversation
from stoker.tasks.chat.spec import TEMPLATES, ChatSpec
from stoker.tasks.chat.template import Template, unknown_marks

MAX_TEMPLATE_BYTES = 1 << 20


def stop_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def first_template(
    spec: ChatSpec, blueprint: Blueprint, first_rows: Callable[[], list[Conversation]], today: datetime
) -> Template:
    """For a run that has no model of its own yet. Fills in `data.template` and `model.train_tokens`."""
    settings, base, start = spec.model, blueprint.base, blueprint.start
    source, revision = base.name, base.revision
    if settings.tokenizer:
        source, revision = model_folder(settings.tokenizer), None
    elif start and (start[0] / "tokenizer_config.json").is_file():
        source, revision = str(start[0]), None
    tokenizer = load_tokenizer(source, revision, spec.run.trust)
    if spec.data.template is None:
        spec.data.template = _usual_template(first_rows(), bool(tokenizer.chat_template))
    tokenizer.add_tokens(settings.new_tokens)
    marks = _set_template(tokenizer, spec.data.template, source)

    own_stops = stop_ids(base.generation_config)
    template = Template(tokenizer, own_stops, today)
    untrained = [*settings.new_tokens, *marks]
    # A model that does not stop on the template's end of turn was not trained with that template.
    if template.stop_id not in (own_stops or [tokenizer.eos_token_id]):
        untrained += template.marks_in_use()
    if start:
        untrained = [*tokenizer.convert_ids_to_tokens(start[1].token_ids), *untrained]
    given = settings.train_tokens
    settings.train_tokens = list(dict.fromkeys(untrained)) if given is None else given
    vocabulary = tokenizer.get_vocab() if untrained or given else {}
    if unknown := [token for token in settings.train_tokens if token not in vocabulary]:
        raise InputError(f"model.train_tokens: {unknown[0]} is not a token. Add it with model.new_tokens.")
    wanted = {vocabulary[token] for token in (*settings.train_tokens, *settings.new_tokens, *marks)}
    blueprint.token_ids = sorted(wanted.union(start[1].token_ids if start else []))
    return template


def saved_template(spec: ChatSpec, folder: Path, today: datetime | None) -> Template:
    tokenizer = load_tokenizer(str(folder), None, spec.run.trust)
    return Template(tokenizer, stop_ids(saved_generation_config(folder)), today)


def require_same_template(spec: ChatSpec, template: Template) -> None:
    name = spec.data.template or ""
    if (
        name not in TEMPLATES
        and Path(name).is_file()
        and not template.tokenizer.chat_template.endswith(_read(Path(name)))
    ):
        raise InputError(f"{name} is not the template that the run began with. Restore it, or pass --fresh.")


def generation_config(base_config: Any, template: Template) -> Any:
    config = copy.deepcopy(base_config)
    pad = template.tokenizer.pad_token_id
    config.eos_token_id, config.bos_token_id = template.stop_ids, template.tokenizer.bos_token_id
    config.pad_token_id = template.stop_id if pad is None else pad
    config._from_model_config = False
    if not config.do_sample:  # transformers refuses to save settings that would have no effect
        config.temperature = config.top_p = config.top_k = None
    return config


def _usual_template(rows: list[Conversation], has_own: bool) -> str:
    """Plain text never meets the template, so it is no reason to take a model's own away."""
    is_text = all(row.text is not None for row in rows)
    if all(row.is_raw for row in rows) and not (is_text and has_own):
        return "none"
    return "model" if has_own else "plain"


def _set_template(tokenizer: Any, name: str, source: str) -> list[str]:
    """Returns the marks that had to be added to the vocabulary."""
    if name == "model":
        if not tokenizer.chat_template:
            raise InputError(f"{source} has no chat template. Set data.template=plain, or give a Jinja file.")
        return []
    if name in TEMPLATES and name != "chatml" and tokenizer.eos_token is None:
        raise InputError(f"The tokenizer of {source} has no end token. Set data.template=chatml.")
    tokenizer.chat_template = builtin_template(name, tokenizer) if name in TEMPLATES else _read(Path(name))
    marks = unknown_marks(tokenizer.chat_template, tokenizer)
    tokenizer.add_tokens(marks, special_tokens=True)
    return marks


def _read(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEMPLATE_BYTES >> 20} MB. Give a Jinja template.")
    return "".join(text_lines(path)).replace("\r\n", "\n")
