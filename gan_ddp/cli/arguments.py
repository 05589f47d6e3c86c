"""Arguments that several commands take."""

import argparse
from typing import Any

from omegaconf import OmegaConf

from gan_ddp.config.schema import Resolution, read_resolution
from gan_ddp.errors import UserError


def add_model(parser: argparse.ArgumentParser, device: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, checkpoint, file of weights or pretrained name")
    if device:
        parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if any")
    parser.add_argument("--trust-code", action="store_true", help="follow an import path stored in MODEL")


def parse_resolution(text: str) -> Resolution:
    try:
        return read_resolution(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it is '{text}': {error}") from None


def parse_arguments(pairs: list[str]) -> dict[str, Any]:
    """`key=value` pairs, typed as on the training command line so that both find the same cache entry."""
    arguments = OmegaConf.create()
    for pair in pairs:
        problem = UserError(f"Cannot read --arg '{pair}'. Write KEY=VALUE, as in --arg split=test.")
        if "=" not in pair:
            raise problem
        try:
            arguments.merge_with_dotlist([pair])
        except Exception as error:  # OmegaConf lets YAML's errors through beside its own.
            raise problem from error
    return OmegaConf.to_container(arguments)  # type: ignore[return-value]
