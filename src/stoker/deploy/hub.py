"""Uploads a run's model, card and curves to the Hugging Face Hub. No sample, picture or local path goes."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import yaml
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from stoker.deploy.card import card
from stoker.errors import InputError, StokerError
from stoker.events import Scored
from stoker.files import to_json
from stoker.runs.folder import Run
from stoker.runs.sharing import shared_spec, without_paths
from stoker.runs.tensorboard import TensorBoard
from stoker.spec import Spec
from stoker.spec_loader import PUSHED_SPEC

SCORES = "metrics.json"
REFUSALS = (401, 403, 404)


@contextmanager
def staging(run: Run) -> Iterator[Path]:
    """Inside the run if it can be, where the weights can be linked instead of copied."""
    beside = run.path if os.access(run.path, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".push-", dir=beside) as folder:
        yield Path(folder)


def stage(run: Run, spec: Spec, repository: str, folder: Path) -> int:
    """Adds the run's files to any exports that are there. Returns the model's step."""
    model = run.best_model()
    for path in (model, run.metrics_file, *model.rglob("*")):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and could lead anywhere. Replace it with what it points to.")
    before = (model / SCORES).read_bytes()
    shutil.copytree(model, folder, copy_function=_linked, dirs_exist_ok=True)
    if (model / SCORES).read_bytes() != before:
        raise StokerError(f"{run} saved a better model meanwhile. Try again.")
    # The other fields hold prompts, transcripts and file names.
    scores = {name: value for name, value in json.loads(before).items() if isinstance(value, int | float)}
    for path in list(folder.rglob("*.md")):
        path.unlink()
    for path in [path for path in folder.rglob("*.json") if "config" in path.name]:
        _replace(path, to_json(without_paths(json.loads(path.read_text(encoding="utf-8"))), indent=2))
    tree = shared_spec(spec)
    _replace(folder / SCORES, to_json(scores))
    _replace(folder / PUSHED_SPEC, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
    _replace(folder / "README.md", card(repository, tree, run.summary, scores))
    _stage_curves(run, folder)
    return int(scores["step"])


def _linked(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one without links
        shutil.copyfile(source, target)


def _replace(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)  # it may be a link to the run's own file
    path.write_text(text, encoding="utf-8")


def _stage_curves(run: Run, folder: Path) -> None:
    """As lines, and in one event file of a fixed name, which the Hub draws."""
    with (
        run.metrics_file.open(encoding="utf-8") as lines,
        (folder / run.metrics_file.name).open("x", encoding="utf-8") as copy,
        closing(TensorBoard(folder / "tensorboard", "stoker")) as board,
    ):
        for line in (line for line in lines if line.endswith("\n")):
            record = json.loads(line)
            step, split = record.pop("step"), record.pop("split")
            values = {name: value for name, value in record.items() if isinstance(value, int | float)}
            print(to_json({"step": step, "split": split} | values), file=copy)
            board.handle(Scored(step, split, values, is_best=False))


def upload(folder: Path, repository: str, step: int, public: bool) -> str:
    """Returns the repository's address. One that exists keeps its visibility."""
    api = HfApi()
    try:
        address = api.create_repo(repository, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=address.repo_id, folder_path=folder, commit_message=f"The model of step {step}"
        )
    except Exception as error:  # the client passes on those of its own libraries
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        is_refused = isinstance(error, HfHubHTTPError) and error.response.status_code in REFUSALS
        if is_refused or isinstance(error, LocalTokenNotFoundError):
            raise InputError(
                f"The Hub refuses {repository}: {cause}. "
                "Check the name, and `hf auth login` with a token that may write."
            ) from None
        raise StokerError(f"The upload to {repository} failed: {cause}. Check your network.") from None
    return str(address)
