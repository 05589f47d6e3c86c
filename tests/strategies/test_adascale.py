import pytest
import torch
from launching import TOY, Job, assert_identical, metrics, start, train
from torch import nn
from toys import sabotage

from gan_ddp.config.schema import ROLES
from gan_ddp.distributed.world import join_world
from gan_ddp.strategies.adascale import AdaScaleStrategy
from gan_ddp.strategies.base import StrategySetup
from gan_ddp.tasks.batch import Result


def check_gain(independent):
    """A linear net's gradient is its input, so we choose each micro-batch's. Two ranks of four make a scale of 8."""
    with join_world("cpu") as world:
        strategy = AdaScaleStrategy(world, 1, False)
        strategy.check("run", micro_batches=4)
        nets = [strategy.wrap(nn.Linear(5000, 1, bias=False)) for _ in ROLES]
        sgd = dict.fromkeys(ROLES, torch.optim.SGD)
        strategy.build_optimizers(dict(zip(ROLES, nets, strict=True)), StrategySetup(sgd))
        source = torch.Generator().manual_seed(world.rank if independent else 0)
        for step in range(1, 21):
            strategy.set_options({role: {"lr": 0.1} for role in ROLES})
            strategy.begin_step(step, last=False)
            inputs = (
                torch.randn(4, 5000, generator=source)
                if independent
                else torch.randn(5000, generator=source).expand(4, -1)
            )
            closures = [lambda x=x: Result(nets[0](x).sum() / 4, {}) for x in inputs]
            before = nets[0].module.weight.detach().clone()
            gain = strategy.update("g", "generator", closures).statistics["adascale/gain_g"].item()
            torch.testing.assert_close(before - nets[0].module.weight, 0.1 * gain * world.mean(inputs.mean(0))[None])
        assert gain == pytest.approx(8 if independent else 1, rel=0.05 if independent else 1e-4)
        assert strategy.state_dict()["adascale"]["progress"] == pytest.approx(20 * gain, rel=0.05)


@pytest.mark.parametrize("independent", [False, True])
def test_the_gain_is_one_for_identical_gradients_and_the_scale_for_independent_ones(independent):
    Job(check_gain, independent, ranks=2).expect(0)


@pytest.mark.slow
def test_the_gain_advances_the_schedule_and_is_logged_and_checkpointed(tmp_path):
    base = [*TOY, "strategy.adascale=true", "train.micro_batch_size=2", "schedule.name=linear", "train.steps=20"]
    base += ["log.every=1", sabotage("SIGTERM", 3, once=tmp_path / "stopped")]
    assert train(tmp_path / "broken", ranks=2, base=base)["step"] == 3
    assert_identical(train(tmp_path / "broken", ranks=2, base=base), train(tmp_path / "whole", ranks=2, base=base))
    lines, progress = metrics(tmp_path / "whole"), 0
    for line in lines:
        assert line["lr/g"] == pytest.approx(1e-3 * (1 - progress / 20), abs=1e-9)
        progress += line["adascale/gain_g"]
    assert len(lines) < 20 <= progress


def test_one_gradient_is_too_few(tmp_path):
    assert "needs two or more" in start(tmp_path, "strategy.adascale=true").expect(2)
