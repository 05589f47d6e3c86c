"""Weights from elsewhere are checked before they are used."""

from torch import nn

from gan_ddp.errors import UserError


def require_finite(net: nn.Module, owner: str) -> None:
    """A buffer may hold infinities, as a mask for attention does."""
    weights = ((name, each) for name, each in net.named_parameters() if not nn.parameter.is_lazy(each))
    buffers = ((name, each) for name, each in net.named_buffers() if not nn.parameter.is_lazy(each))
    broken = [name for name, each in weights if not each.isfinite().all()]
    if broken := broken or [name for name, each in buffers if each.isnan().any()]:
        raise UserError(
            f"'{broken[0]}' of {owner} is not finite: its training had diverged, or it is damaged. "
            "Use an earlier checkpoint."
        )
