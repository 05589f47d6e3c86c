"""The check at launch finds a fault in one small gradient, and lets rounding pass. The traces are real ones."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from launching import TOY, Job, narrowed

import gan_ddp
from gan_ddp.distributed.world import join_world
from gan_ddp.training.build import bare_trainer
from gan_ddp.training.phases import plan_phases
from gan_ddp.training.replay import tracer as rehearsing
from gan_ddp.training.replay.comparison import folded
from gan_ddp.training.replay.freezing import NotReplayable, require_no_host_work
from gan_ddp.training.replay.program import Program, aten
from gan_ddp.training.replay.tracer import Tracer


@contextmanager
def traced(recipe, *options, device="cpu"):
    """Of G's update alone, to be quick."""
    config = gan_ddp.load_config(recipe, [*(narrowed(recipe) if recipe else TOY), "train.reuse_fakes=false", *options])
    with join_world(device) as world, bare_trainer(config, world) as trainer:
        phases = plan_phases(trainer.nets, trainer.objective, config.train)
        tracer = Tracer(trainer, [replace(each, new_reals=True) for each in phases if each.name == "g"], True)
        tracer.run_eagerly()
        tracer.trace()
        yield tracer


def expect_to_find(tracer, prefix, factor):
    """The replayed gradients whose names start so come out wrong by a factor."""
    (update,) = tracer.updates
    gradients, play = [each for name, each in update._by_name.items() if name.startswith(prefix)], update.play

    def faulty():
        play()
        for gradient in gradients:
            gradient.mul_(factor)

    update.play = faulty
    with pytest.raises(NotReplayable, match=f"phase g differ from the eager update's: {prefix}"):
        tracer.check()
    update.play = play


def convolve_otherwise(*arguments):
    """As an algorithm that adds up in another order, before its result is rounded."""
    exact = aten.convolution(*(each.float() if torch.is_tensor(each) else each for each in arguments))
    error = 2e-7 if arguments[0].dtype == exact.dtype else 1e-4  # In nets so small, less may flip no last bit.
    return exact.add_(error * exact.std() * torch.randn_like(exact)).to(arguments[0].dtype)


def round_transposed_convolutions_otherwise(program):
    ((piece,),) = program._stages
    for node in piece.function.graph.find_nodes(op="call_function", target=aten.convolution.default):
        node.target = convolve_otherwise if node.args[6] else node.target
    piece.function.recompile()


@pytest.mark.parametrize(
    ("recipe", "precision", "prefix", "factor"),
    [
        ("stylegan2_ada", "bf16", "mapping", 0.5),
        ("esrgan", "bf16", "body.0.rdb2.conv5.bias", 0),
        ("biggan", "fp32", "attention.0.query", 1.02),  # It is behind a gate that starts at 0.
    ],
)
@pytest.mark.slow
def test_a_fault_in_one_small_gradient_is_found(recipe, precision, prefix, factor):
    with traced(recipe, f"train.precision={precision}") as tracer:
        assert tracer.check() == 0
        expect_to_find(tracer, prefix, factor)


@pytest.mark.parametrize(
    ("recipe", "precision", "prefix"),
    [
        ("dcgan", "bf16", "norms.1.bias"),
        ("cyclegan", "bf16", "to_inputs.last.bias"),
        ("wgan_gp", "fp32", "blocks.0.norm2.norm.bias"),  # Its biases before batch norm have only noise.
    ],
)
@pytest.mark.slow
def test_rounding_passes_and_hides_no_fault(recipe, precision, prefix):
    with traced(recipe, f"train.precision={precision}") as tracer:
        round_transposed_convolutions_otherwise(*tracer.programs)
        usual = tracer._rounding
        if precision == "bf16":  # Whether one run stays within the usual tolerance depends on the CPU.
            tracer._rounding = usual._replace(tolerance=1e-4)
        assert tracer.check() > 0
        assert len(tracer._expected) > 1, "one run was enough, so this shows nothing"
        tracer._rounding = usual
        expect_to_find(tracer, prefix, 0)


def find_a_fault_in_a_graph():
    with traced("stylegan2_ada", "train.precision=bf16", device="cuda") as tracer:
        tracer.capture()
        tracer.check()
        expect_to_find(tracer, "mapping", 0)


@pytest.mark.cuda
def test_a_fault_in_a_captured_update_is_found():
    Job(find_a_fault_in_a_graph).expect(0)


def test_every_element_of_a_large_tensor_counts():
    tensor = torch.zeros(3, 5000)
    tensor[-1, -1] = 2
    assert len(folded(tensor)) < 5000
    assert folded(tensor).norm() == 2


def test_eager_backward_passes_stay_on_the_programs_thread():
    """Or cuDNN would tune each convolution twice, and perhaps differently."""
    with traced(None) as tracer:
        seen = []
        weight = next(tracer.parts["generator"].parameters())
        weight.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
        tracer.run_eagerly()
    assert seen == [False]


COUNT = torch.zeros(())


@pytest.mark.parametrize(
    "work",
    [lambda x: x * torch.rand(()), lambda x: x * COUNT, lambda x: (COUNT.add_(1), x + 1)[1]],
    ids=["draws", "reads", "counts"],
)
def test_work_on_the_cpu_is_noticed(work):
    """The meta device stands in for a GPU: it too takes a CPU's scalars."""
    with pytest.raises(NotReplayable, match="on a CPU tensor"):
        require_no_host_work(Program(lambda inputs: [[work(*inputs)]], [torch.ones(3, device="meta")], []))


def test_a_constant_on_the_cpu_is_no_work():
    program = Program(
        lambda x: [[x[0] * torch.tensor(2.0).sqrt() * torch.ones(())]], [torch.ones(3, device="meta")], []
    )
    assert any(node.meta["val"].is_cpu for node in program.calls)
    require_no_host_work(program)


def test_work_on_the_cpu_is_never_captured(monkeypatch):
    monkeypatch.setattr(rehearsing, "capture", lambda _: None)
    with traced(None) as tracer, pytest.raises(NotReplayable, match="on a CPU tensor"):
        tracer.capture()
