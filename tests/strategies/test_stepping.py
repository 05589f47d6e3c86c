import pytest
import torch

from gan_ddp.config.schema import OptimizerConfig
from gan_ddp.strategies.optimizers import optimizer_factory
from gan_ddp.strategies.stepping import LARGE_WEIGHT, GuardedOptimizer


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
def test_a_large_channels_last_weight_takes_the_plain_optimizers_steps(name):
    """Its gradient is handed over with other strides, which is right only while fused optimizers ignore them."""
    first, *gradients = torch.randn(3, LARGE_WEIGHT // 16, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    ours, plain = first.to(memory_format=torch.channels_last, copy=True), first.clone()
    factory = optimizer_factory(OptimizerConfig(name=name, lr=0.1), "optim", torch.device("cpu"))
    guarded, stock = GuardedOptimizer({"weight": ours}, factory), factory([plain], fused=False)
    for gradient in gradients:
        ours.grad, plain.grad = torch.empty_like(ours).copy_(gradient), gradient
        guarded.step(torch.tensor(True))
        stock.step()
    torch.testing.assert_close(ours, plain)
