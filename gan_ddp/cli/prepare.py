"""Decode a data source ahead of training, and report it. Given a recipe, also draw a sheet of examples."""

import argparse
import re
import shlex

from gan_ddp import console
from gan_ddp.cli.arguments import add_value_range, parse_arguments, parse_resolution, path
from gan_ddp.config.loading import load_config
from gan_ddp.config.schema import spelled
from gan_ddp.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="+", metavar="SOURCE", help="what data.source takes; then any key=value")
    parser.add_argument("--config", metavar="RECIPE_OR_FILE", help="prepare for its task, as `train` would")
    parser.add_argument("--sheet", type=path, metavar="FILE", help="for the examples; default: examples.png")
    parser.add_argument("--resolution", type=parse_resolution, metavar="R", help="a side or HEIGHT,WIDTH")
    parser.add_argument("--channels", type=int, help="default: as the source has them")
    parser.add_argument("--fit", choices=("crop", "pad"), default="crop", help="for images of other proportions")
    parser.add_argument("--condition", metavar="COLUMNS", help="as data.condition, such as age,smile")
    add_value_range(parser, "as data.value_range")
    parser.add_argument("--arg", action="append", default=[], metavar="KEY=VALUE", help="one of data.args; repeatable")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--out", type=path, metavar="DIR", help="write a folder to train on, in place of the cache")
    place.add_argument("--cache-dir", metavar="DIR", help="as data.cache_dir")


def run(args: argparse.Namespace) -> None:
    first, *rest = args.words
    is_source = not re.match(r"[a-z_]+(\.\w+)*=", first) or path(first).exists()
    overrides = rest if is_source else args.words
    if args.config or args.sheet or overrides:
        _for_a_run(args, [f"data.source={first}"] * is_source + _settings(args) + overrides)
    elif args.resolution is None:
        raise UserError("Give --resolution, or a recipe in --config.")
    else:
        _images(args, first)


def _settings(args: argparse.Namespace) -> list[str]:
    """The options, as overrides for `train`."""
    options = {"resolution": args.resolution and spelled(args.resolution), "channels": args.channels}
    options |= {"fit": args.fit, "cache_dir": args.cache_dir, "condition": args.condition}
    settings = [f"data.{key}={value}" for key, value in options.items() if value not in (None, "crop")]
    if args.out:  # The folder has the rest in it.
        return settings
    settings += [f"data.args.{argument}" for argument in args.arg]
    return settings + (["data.value_range=[{:.15g},{:.15g}]".format(*args.value_range)] if args.value_range else [])


def _images(args: argparse.Namespace, source: str) -> None:
    from gan_ddp.data.loading import data_config
    from gan_ddp.data.preparing import describe, prepare

    options = {"resolution": args.resolution, "channels": args.channels, "fit": args.fit, "cache_dir": args.cache_dir}
    options["condition"] = args.condition
    config = data_config(source=source, args=parse_arguments(args.arg), value_range=args.value_range, **options)
    _show(describe(prepare(config, args.out)), [f"data.source={args.out or source}", *_settings(args)])


def _for_a_run(args: argparse.Namespace, overrides: list[str]) -> None:
    if args.out:
        raise UserError("--out writes plain images of one size. Leave out --config, --sheet and key=value, or --out.")
    config = load_config(args.config, overrides)
    from gan_ddp.distributed.group import Group
    from gan_ddp.inference.examples import write_examples
    from gan_ddp.training.resolving import resolve

    data = write_examples(resolve(config, Group()), sheet := args.sheet or path("examples.png"))
    found = data.summary if data.input_shape else f"{len(data):,} samples of {'x'.join(map(str, data.item_shape))}"
    _show(f"{found}\nWrote examples to {sheet}", [*(["--config", args.config] if args.config else []), *overrides])


def _show(report: str, words: list[str]) -> None:
    console.show(f"{report}\n\nTrain on them with:\n  gan-ddp train {shlex.join(words)}")
