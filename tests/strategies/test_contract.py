"""What every strategy promises."""

import signal

import pytest
import torch
from launching import TOY, assert_identical, assert_same_weights, latest, metrics, saved_steps, start, train, wait_until
from toys import distance_from_stripes, sabotage

import gan_ddp

pytestmark = pytest.mark.slow

STRATEGIES = ["ddp", "zero", "fsdp", "ps", "redis", "rpc"]
PENALISED = ["loss.name=wasserstein", "loss.regularizers.gradient_penalty.weight=1", "train.micro_batch_size=4"]
EXACT = [*TOY, *PENALISED, "train.precision=fp64", "loss.regularizers.r1.every=2", "schedule.name=linear"]


def ranks_for(strategy, workers):
    return workers if strategy in ("ddp", "zero", "fsdp") else workers + 1


@pytest.fixture(scope="module")
def ddp_weights(tmp_path_factory):
    return train(tmp_path_factory.mktemp("ddp"), base=EXACT)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_learns_on_schedule_and_its_checkpoint_samples_well(tmp_path, strategy):
    options = [
        "model.args.norm=true",
        "train.steps=100",
        "log.every=25",
        "schedule.name=linear",
        "optim.generator.lr=0.02",
    ]
    options += ["optim.discriminator.lr=0.01", "train.micro_batch_size=6", "loss.regularizers.r1.gamma=1"]
    checkpoint = train(tmp_path, *options, f"strategy.name={strategy}", ranks=ranks_for(strategy, 2))
    assert [line["lr/g"] for line in metrics(tmp_path)] == pytest.approx([0.0152, 0.0102, 0.0052, 0.0002])
    assert "penalty/r1" in metrics(tmp_path)[-1]

    generator, z = gan_ddp.load_generator(tmp_path, trust_code=True), torch.randn(256, 6, generator=torch.Generator())
    assert distance_from_stripes(generator(z)) < 0.25
    generator.load_state_dict(checkpoint["generator"])  # The live net, whose statistics came from the workers.
    assert checkpoint["generator"]["layers.2.num_batches_tracked"] > 20
    assert distance_from_stripes(generator(z)) < 0.25


@pytest.mark.parametrize(
    ("strategy", "workers"), [("zero", 2), ("fsdp", 3), ("ps", 2), ("redis", 1), ("rpc", 1), ("rpc", 2)]
)
def test_matches_ddp(tmp_path, ddp_weights, strategy, workers):
    weights = train(tmp_path, f"strategy.name={strategy}", ranks=ranks_for(strategy, workers), base=EXACT)
    assert_same_weights(weights, ddp_weights, 1e-8)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_checkpoints_pass_to_and_from_ddp(tmp_path, strategy):
    base, theirs = [*EXACT, "schedule.name=constant"], f"strategy.name={strategy}"
    train(tmp_path / "mixed", "train.steps=2", base=base)
    train(tmp_path / "mixed", "train.steps=4", theirs, ranks=2, base=base)
    assert_same_weights(train(tmp_path / "mixed", base=base), train(tmp_path / "whole", base=base), 1e-8)


@pytest.mark.parametrize("strategy", ["zero", "fsdp", "ps", "rpc"])
def test_a_synchronous_strategy_skips_an_infinity_and_resumes_exactly(tmp_path, strategy):
    base = [*TOY, "model.args.norm=true", f"strategy.name={strategy}", sabotage("infinity", 2, ranks=[2])]
    base += [f"train.sync_batchnorm={strategy in ('zero', 'fsdp')}"]  # It would spread the fault over the workers.
    output = start(tmp_path / "broken", "train.steps=4", ranks=3, base=base).expect(0)
    assert metrics(tmp_path / "broken")[0]["skipped_updates"] == 0.25
    assert_identical(train(tmp_path / "broken", ranks=3, base=base), train(tmp_path / "whole", ranks=3, base=base))
    if strategy in ("ps", "rpc"):
        assert output.count("non-finite discriminator gradient from worker 2;") == 1
        assert {"worker/1/grad_norm/g", "worker/2/grad_norm/d", "worker/2/staleness"} <= metrics(tmp_path / "whole")[
            0
        ].keys()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_dead_peer_causes_no_hang_and_the_run_resumes(tmp_path, strategy, victim):
    options = [f"strategy.name={strategy}", "checkpoint.every=2", "train.timeout_seconds=8"]
    job = start(tmp_path, *options, "train.steps=1000000", sabotage("dawdle", 1, 10**6, ranks=[0, 1]), ranks=2)
    wait_until(lambda: saved_steps(tmp_path))
    job.signal(signal.SIGKILL, [victim])
    assert job.wait([1 - victim]) == [1], job.output
    assert "error: " in job.output
    assert "Traceback" not in job.output
    step = latest(tmp_path)["step"]
    assert train(tmp_path, *options, "loss.regularizers=null", f"train.steps={step + 2}", ranks=2)["step"] == step + 2


@pytest.mark.parametrize("strategy", ["ps", "redis", "rpc"])
def test_a_server_without_workers_is_refused(tmp_path, strategy):
    assert "--nproc-per-node 2" in start(tmp_path, f"strategy.name={strategy}").expect(2)
