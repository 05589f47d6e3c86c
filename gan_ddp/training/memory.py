"""Refusing nets that cannot fit in memory, and naming the mend when a run is out of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from gan_ddp.config.schema import Config, NetConfig, spelled
from gan_ddp.data.limits import machine_memory
from gan_ddp.errors import LocalError, TrainingError, UserError, first_line, is_out_of_memory
from gan_ddp.models.sizing import count_numbers


def require_room(config: Config, role: str, net: NetConfig) -> None:
    """Linux would kill the process without a word, while it built such a net of the zoo."""
    memory = machine_memory()
    if 4 * (count := count_numbers(net, role, config.data.resolution, config.data.channels or 1, 0)) > memory:
        raise UserError(
            f"The {role} of {net.name} would have {count:.3g} weights, which need more than this machine's "
            f"{decimal(memory)} of memory. Lower {config.model.key_of(role)}.args.width."
        )


@contextmanager
def explaining_exhaustion(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        raise LocalError(f"Out of memory. {_mend(config)}. The cause: {first_line(error)}.") from error


def _mend(config: Config) -> str:
    return (
        f"Lower train.micro_batch_size (now {config.train.micro_batch_size or 'unset'}), which splits "
        f"train.batch_size={config.train.batch_size} into smaller passes. If 1 is too many, try train.recompute=true "
        f"or strategy.name=fsdp, or lower data.resolution={spelled(config.data.resolution)} or model.args.width"
    )
