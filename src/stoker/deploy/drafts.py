"""An export takes its place only once it is whole and has passed its comparison."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker.errors import InputError

# Left beside a new model, these would be loaded in its place.
STALE = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "adapter_*.safetensors",
    "adapter_config.json",
    "model.bin",
)


@contextmanager
def drafted(out: Path, is_folder: bool) -> Iterator[Path]:
    """Yields where to write `out`. A folder's other files stay as they are."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=out if out.is_dir() else out.parent, prefix=".export-")
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    with scratch as name:
        folder = Path(name)
        yield folder if is_folder else folder / out.name
        target = out if is_folder else out.parent
        target.mkdir(exist_ok=True)
        stale = {file for pattern in STALE for file in target.glob(pattern) if is_folder}
        for file in list(folder.iterdir()):
            file.chmod(
                target.stat().st_mode & 0o666
            )  # safetensors makes files that only their owner can read
            stale.discard(file.replace(target / file.name))
        for file in stale:
            file.unlink()
