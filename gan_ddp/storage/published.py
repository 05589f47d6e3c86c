"""Finding the weights in a published model's folder, on this machine or on huggingface.co."""

import fnmatch
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gan_ddp.errors import UserError, first_line, listing

HUB = "hf:"
WEIGHTS = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pkl")  # The suffixes, best first.
_SECONDS_TO_ANSWER = 10


class Layout(NamedTuple):
    """A reader is given the weights, and finds the configuration beside them."""

    config: str
    weights: tuple[str, ...]  # Patterns, best first. Of several matches, the last by name is the latest.
    folder: str = ""


_DIFFUSERS = tuple(f"diffusion_pytorch_model{variant}{suffix}" for variant in ("", ".*") for suffix in WEIGHTS)
_LAYOUTS = (
    Layout("config.json", _DIFFUSERS, "vae/"),
    Layout("config.json", _DIFFUSERS),
    Layout("config.json", ("g_[0-9]*", "generator*", "model.safetensors", "pytorch_model.bin")),
    Layout("config.yaml", ("pytorch_model.bin",)),
)


def weights_in(folder: Path) -> Path | None:
    """None unless it is a folder with one of the layouts."""
    files = _of_layout(lambda pattern: [str(path.relative_to(folder)) for path in folder.glob(pattern)])
    return folder / files[-1] if files else None


@cache  # A launch reads its MODEL several times.
def fetch(name: str) -> Path:
    """The weights of `hf:OWNER/NAME[/PATH]`, in the hub's cache. Its locks let one process of a node download them."""
    from huggingface_hub import hf_hub_download

    parts = name.removeprefix(HUB).strip("/").split("/")
    if len(parts) < 2 or {"", ".", ".."} & set(parts):
        raise UserError(f"Cannot read '{name}'. Write hf:OWNER/NAME, as in hf:stabilityai/sd-vae-ft-mse.")
    repository, inside = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        names, failure = _list_files(repository)
        if not (files := _choose(names, inside)):
            raise failure or _no_choice(name, repository, names)
        return [Path(hf_hub_download(repository, file, local_files_only=bool(failure))) for file in files][-1]
    except UserError:
        raise
    except Exception as error:  # The client's errors change with its version, and with its HTTP library.
        raise UserError(
            f"Cannot download {name} ({type(error).__name__}: {first_line(error)}). Check the name, and run "
            "`hf auth login` if the model is gated or private. Without a network, give a copy of its folder."
        ) from error


def _list_files(repository: str) -> tuple[list[str], Exception | None]:
    """Those on the hub or, with the reason why it gave none, those in the cache."""
    from huggingface_hub import constants, model_info

    try:
        return [file.rfilename for file in model_info(repository, timeout=_SECONDS_TO_ANSWER).siblings or ()], None
    except Exception as error:
        cached = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
        if not (main := cached / "refs" / "main").is_file():
            raise
        snapshot = cached / "snapshots" / main.read_text().strip()
        return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()], error


def _choose(names: list[str], inside: str) -> list[str]:
    """The files that are needed, with the weights last. Empty if there are none, or several to choose from."""
    if inside in names:
        beside = {str(PurePosixPath(inside).with_name(layout.config)) for layout in _LAYOUTS}
        return [*sorted(beside.intersection(names)), inside]
    prefix = f"{inside}/" if inside else ""
    below = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if files := _of_layout(partial(fnmatch.filter, below)):
        return [prefix + file for file in files]
    weights = _weights_among(below)
    is_one_model = len({PurePosixPath(name).with_suffix("") for name in weights}) == 1
    return _choose(names, prefix + weights[0]) if is_one_model else []


def _of_layout(matching: Callable[[str], list[str]]) -> list[str]:
    for config, patterns, folder in _LAYOUTS:
        if matching(folder + config) and (
            found := next(filter(None, (matching(folder + each) for each in patterns)), None)
        ):
            return [folder + config, max(found)]
    return []


def _weights_among(names: list[str]) -> list[str]:
    return [name for suffix in WEIGHTS for name in names if name.endswith(suffix)]


def _no_choice(name: str, repository: str, names: list[str]) -> UserError:
    if not (weights := _weights_among(names)):
        return UserError(f"{name} holds no file of weights. Check the name.")
    return UserError(f"{name} is not one model. Write {HUB}{repository}/FILE, with one of: {listing(weights)}.")
