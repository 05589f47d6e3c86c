"""List the model zoo and what each recipe is for."""

import argparse
import inspect

from rich.console import Console
from rich.table import Table

from gan_ddp.config.recipes import list_recipes, purpose_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    import torch

    from gan_ddp.models.registry import MODELS, get_model, task_of

    table = Table("Model", "Task", "G", "D", "What it is", box=None, caption="Parameters at 32x32 RGB, without labels.")
    for name in MODELS.names():
        with torch.device("meta"):
            sizes = [f"{sum(weight.numel() for weight in net.parameters()):,}" for net in get_model(name)]
        table.add_row(name, task_of(name), *sizes, (inspect.getdoc(MODELS.find(name)) or "").partition("\n")[0])
    Console().print(table)
    print("\nWith the spandrel extra, also its upscalers, as in model.generator.name=spandrel:SPAN.\n")
    recipes = Table("Recipe for --config", "What it is for", box=None)
    for name in list_recipes():
        recipes.add_row(name, purpose_of(name))
    Console().print(recipes)
