"""The recipe files, and the parts of a file that hold only from some size on, or only in fine-tuning."""

import math
from pathlib import Path
from typing import Any

from gan_ddp.config.reading import read_file
from gan_ddp.config.schema import Config, sides
from gan_ddp.errors import UserError

DEFAULT_RECIPE, RECIPE_FOR_OTHER_NETS = "quickstart", "plain"
_PACKAGE = Path(__file__).parents[1]
# gan_ddp/recipes links to the checkout's configs/, so a wheel carries them. Not every copy of a checkout keeps links.
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_SIZES = {str(2**power) for power in range(2, 16)}


def list_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def read_recipe(name: str) -> dict[str, Any]:
    return read_file(RECIPES / f"{name}.yaml")


def purpose_of(name: str) -> str:
    """The first line of a recipe's file is a comment that says what it is for."""
    return (RECIPES / f"{name}.yaml").read_text("utf-8").partition("\n")[0].removeprefix("# ")


def parts_that_apply(file: dict[str, Any], config: Config | None, has_generator: bool = True) -> list[dict[str, Any]]:
    """A file's sections, and then its `from_size` and `fine_tuning`, as far as they hold for `config`."""
    common = dict(file)
    by_size, fine_tuning = (_section(common.pop(key, None), key) for key in ("from_size", "fine_tuning"))
    if odd := [side for side in by_size if str(side) not in _SIZES]:
        raise UserError(f"'from_size' has the key '{odd[0]}'. Its keys are powers of two, such as 256.")
    if config is None:
        return [common]
    size = 2 ** round(math.log2(math.prod(sides(config.data.resolution))) / 2)
    sized = [_section(by_size[side], f"from_size.{side}") for side in sorted(by_size, key=int) if int(side) <= size]
    is_tuning = fine_tuning and config.run.init_from is not None and has_generator
    return [common, *sized, *(parts_that_apply(fine_tuning, config) if is_tuning else [])]


def _section(value: Any, key: str) -> dict[Any, Any]:
    if not isinstance(value, dict | None):
        raise UserError(f"'{key}' must hold sections, such as 'train:', with 'key: value' lines below them.")
    return value or {}
