"""Arguments that several commands take."""

import argparse
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gan_ddp import console
from gan_ddp.config.loading import load_config
from gan_ddp.config.schema import Resolution, read_resolution
from gan_ddp.errors import UserError

if TYPE_CHECKING:
    from gan_ddp.storage.loading import Model


def path(text: str) -> Path:
    """A shell leaves the tilde in `--out=~/x` as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for a name such as ~draft)


def add_model(parser: argparse.ArgumentParser, device: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, checkpoint, file of weights or pretrained name")
    add_loading(parser, device)


def add_loading(parser: argparse.ArgumentParser, device: bool = True) -> None:
    if device:
        parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if any")
    parser.add_argument("--trust-code", action="store_true", help="follow an import path stored in MODEL")


@contextmanager
def using_model(args: argparse.Namespace) -> Iterator["Model"]:
    """That of `add_model`. A run folder has several checkpoints, so this ends by saying which one it took."""
    from gan_ddp.storage.loading import choose_device, load_model
    from gan_ddp.storage.runs.checkpoint_file import BEST

    yield (model := load_model(args.model, args.trust_code, choose_device(getattr(args, "device", "cpu"))))
    if step := model.description.step:
        best = path(args.model) / "checkpoints" / BEST
        console.show(
            f"Used step {step} of {args.model}." + f" The run's best score is that of {best}." * best.is_file()
        )


def add_labels(parser: argparse.ArgumentParser, default_class: str) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--class", dest="wanted", metavar="NAME_OR_INDEX", help=f"default: {default_class}")
    meaning = "such as age=30,smile=1; other columns are drawn from the data's rows"
    either.add_argument("--condition", dest="wanted", action=_Values, metavar="NAME=VALUE", help=meaning)


def add_drawing(parser: argparse.ArgumentParser, default_class: str) -> None:
    add_labels(parser, default_class)
    parser.add_argument(
        "--truncation", type=float, action=_Finite, default=1.0, metavar="PSI", help="below 1: safer, less varied"
    )


def add_latents(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--latents", nargs="+", action=_Paths, default=[], metavar="PATH", help="from `project`, or .npz and .npy"
    )


class _Finite(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if not math.isfinite(value):
            raise UserError(f"{option} is {value}. Give a number, usually between 0.5 and 1.")
        setattr(namespace, self.dest, value)


class _Values(argparse.Action):
    """A comma starts another column only before `NAME=`, so `tags=red,big,age=1,5` has two."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option: str | None = None) -> None:
        values = dict(earlier) if isinstance(earlier := getattr(namespace, self.dest), dict) else {}
        for name, is_given, value in (part.partition("=") for part in re.split(r",(?=[^,=]+=)", text.strip(", "))):
            if not is_given or name.strip() in values:
                raise UserError(f"Cannot read {option} '{text}'. Give each name once, as in age=30,smile=1.")
            values[name.strip()] = value
        setattr(namespace, self.dest, values)


class _Paths(argparse.Action):
    """Between spaces, between commas as seeds are, or with the option repeated."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: str | None = None) -> None:
        texts = [text for word in words for text in ([word] if os.access(path(word), os.F_OK) else word.split(","))]
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), *map(path, filter(None, texts))])


def parse_resolution(text: str) -> Resolution:
    try:
        return read_resolution(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is '{text}': {error}") from None


def add_value_range(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--value-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help=meaning)


def parse_arguments(pairs: list[str]) -> dict[str, Any]:
    """`key=value` pairs, typed as on the training command line so that both find the same cache entry."""
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"Cannot read --arg '{wrong[0]}'. Write KEY=VALUE, as in --arg split=test.")
    return load_config(None, ["data.args={}", *(f"data.args.{pair}" for pair in pairs)]).data.args
