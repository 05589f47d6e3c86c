"""Train a GAN, or resume the run that the same command began."""

import argparse
import io
import os
import sys
from pathlib import Path

from gan_ddp.config.loading import load_config
from gan_ddp.config.recipes import DEFAULT_RECIPE, list_recipes
from gan_ddp.config.stored import to_yaml
from gan_ddp.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recipes = ", ".join(list_recipes())
    parser.add_argument(
        "--config", metavar="RECIPE_OR_FILE", help=f"{recipes}, or a YAML file; default {DEFAULT_RECIPE}"
    )
    parser.add_argument("--print-config", action="store_true", help="show every key with its value, and do not train")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.source=photos train.steps=5000")


def run(args: argparse.Namespace) -> None:
    try:
        config = load_config(args.config, args.overrides)
    except UserError as error:
        if os.environ.get("WORLD_SIZE", "1") == "1" or args.print_config:  # Then there is no need to wait for torch.
            raise
        from gan_ddp.distributed.world import fail_to_join

        fail_to_join(error)  # A file may be missing on this node alone.
    if args.print_config:
        has_begun = os.path.exists(Path(config.run.dir).expanduser())  # noqa: PTH110 (it never raises)
        if has_begun or config.run.init_from is not None:  # Only then is torch needed.
            from gan_ddp.distributed.group import Group
            from gan_ddp.training.resolving import resolve

            config = resolve(config, Group())
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # In any locale, so that it reads back as a file.
        print(to_yaml(config), end="")
        return
    from gan_ddp.training.callbacks.user import UserCallbacks
    from gan_ddp.training.launch import launch
    from gan_ddp.training.setup import Supplied

    launch(config, Supplied(), UserCallbacks([]))
