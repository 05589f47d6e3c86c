"""Decode a data source ahead of training, and report its images, classes and skipped files."""

import argparse
import shlex

from gan_ddp import console
from gan_ddp.cli.arguments import add_value_range, parse_arguments, parse_resolution, path
from gan_ddp.config.schema import spelled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="what data.source takes: a path, torchvision:NAME, ...")
    parser.add_argument(
        "--resolution", type=parse_resolution, required=True, metavar="R", help="a side or HEIGHT,WIDTH"
    )
    parser.add_argument("--channels", type=int, help="default: as the source has them")
    parser.add_argument("--fit", choices=("crop", "pad"), default="crop", help="for images of other proportions")
    add_value_range(parser, "as data.value_range")
    parser.add_argument("--arg", action="append", default=[], metavar="KEY=VALUE", help="one of data.args; repeatable")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--out", type=path, metavar="DIR", help="write a folder to train on, in place of the cache")
    place.add_argument("--cache-dir", metavar="DIR", help="as data.cache_dir")


def run(args: argparse.Namespace) -> None:
    from gan_ddp.data.loading import data_config
    from gan_ddp.data.preparing import describe, prepare

    size = spelled(args.resolution)
    options = {"resolution": size, "channels": args.channels, "fit": args.fit, "cache_dir": args.cache_dir}
    config = data_config(source=args.source, args=parse_arguments(args.arg), value_range=args.value_range, **options)
    images = prepare(config, args.out)

    settings = [f"data.source={args.out or args.source}"]
    settings += [f"data.{key}={value}" for key, value in options.items() if value not in (None, "crop")]
    settings += [] if args.out else [f"data.args.{argument}" for argument in args.arg]
    if args.value_range and not args.out:
        settings.append("data.value_range=[{:.15g},{:.15g}]".format(*args.value_range))
    console.show(f"{describe(images)}\n\nTrain on them with:\n  gan-ddp train {shlex.join(settings)}")
