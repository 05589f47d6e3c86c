"""Arguments that several commands take."""

from typing import Any

from omegaconf import OmegaConf

from gan_ddp.errors import UserError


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
