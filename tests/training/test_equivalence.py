"""N ranks compute what one does, and one computes what a plain loop does."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import toys
from launching import TOY, Job, assert_same_weights, metrics, train

import gan_ddp
from gan_ddp.data import Batches
from gan_ddp.distributed.draws import Draws

pytestmark = pytest.mark.slow

EXACT = [*TOY, "train.precision=fp64", "ema.rampup=null", "ema.half_life_images=24"]
OPTIMIZERS = {
    "adam": (torch.optim.Adam, {"betas": (0.5, 0.9)}),
    "adamw": (torch.optim.AdamW, {"betas": (0.0, 0.99), "weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9}),
    "sgd": (torch.optim.SGD, {"momentum": 0.5}),
}


def optimizer_overrides(name, **options):
    return [
        f"optim.{role}={json.dumps({'name': name, 'lr': 0.01} | options)}" for role in ("generator", "discriminator")
    ]


def reference_loop(name, d_steps, reuse_fakes, fresh_reals=False):
    """The textbook loop. It shares only its inputs with the trainer."""
    G, D = (net.double() for net in toys.build(8, 1, 0))
    average = copy.deepcopy(G)
    kind, options = OPTIMIZERS[name]
    g_optimizer, d_optimizer = (kind(net.parameters(), lr=0.01, **options) for net in (G, D))
    batches = Batches(gan_ddp.load_dataset("toys:Stripes", 8), 0, 12, slice(None), False, "cpu", torch.float64)
    for step in range(1, 7):
        for turn in range(d_steps):
            reals = batches.at(((step - 1) * (d_steps + fresh_reals) + turn) * 12)["target"]
            z = Draws((0, step, f"d{turn + 1}"), 12).normal(6).double()
            d_optimizer.zero_grad()
            ones = torch.ones(12).double()
            if fresh_reals:  # Only a relativistic loss shows which reals G's update had.
                F.binary_cross_entropy((D(reals) - D(G(z).detach())).sigmoid(), ones).backward()
            else:
                F.binary_cross_entropy(D(reals).sigmoid(), ones).backward()
                F.binary_cross_entropy(D(G(z).detach()).sigmoid(), 0 * ones).backward()
            d_optimizer.step()
        z = z if reuse_fakes else Draws((0, step, "g"), 12).normal(6).double()
        g_optimizer.zero_grad()
        baseline = D(batches.at((step * (d_steps + 1) - 1) * 12)["target"]).detach() if fresh_reals else 0
        F.binary_cross_entropy((D(G(z)) - baseline).sigmoid(), ones).backward()
        g_optimizer.step()
        for mean, weight in zip(average.parameters(), G.parameters(), strict=True):
            mean.data = 0.5**0.5 * mean.data + (1 - 0.5**0.5) * weight.data
    return {"generator": G.state_dict(), "discriminator": D.state_dict(), "generator_ema": average.state_dict()}


@pytest.mark.parametrize(
    ("name", "d_steps", "reuse_fakes"),
    [("adam", 1, True), ("adamw", 5, True), ("rmsprop", 2, False), ("sgd", 1, False)],
)
def test_any_split_of_the_batch_matches_a_plain_loop(tmp_path, name, d_steps, reuse_fakes):
    expected = reference_loop(name, d_steps, reuse_fakes)
    recipe = [
        *optimizer_overrides(name, **OPTIMIZERS[name][1]),
        f"train.d_steps={d_steps}",
        f"train.reuse_fakes={reuse_fakes}",
    ]
    splits = [(1, []), (2, []), (2, ["train.micro_batch_size=2"])]
    if name == "adam":
        splits += [
            (1, ["train.micro_batch_size=5"]),
            (3, ["train.micro_batch_size=3"]),
        ]
    for index, (ranks, extra) in enumerate(splits):
        assert_same_weights(train(tmp_path / str(index), *recipe, *extra, ranks=ranks, base=EXACT), expected, 1e-8)
        for ours, alone in zip(metrics(tmp_path / str(index)), metrics(tmp_path / "0"), strict=True):
            assert ours["loss/d"] == pytest.approx(alone["loss/d"])
            assert ours["grad_norm/g"] == pytest.approx(alone["grad_norm/g"])


def test_with_fresh_reals_g_takes_the_next_batch(tmp_path):
    options = [*optimizer_overrides("sgd", momentum=0.5), "loss.name=relativistic"]
    trained = train(
        tmp_path, *options, "train={d_steps: 2, reuse_fakes: false, fresh_reals: true}", ranks=2, base=EXACT
    )
    assert_same_weights(trained, reference_loop("sgd", 2, False, fresh_reals=True), 1e-8)


@pytest.mark.parametrize("reuse_fakes", [False, True])
def test_with_g_first_d_follows_on_the_same_reals(tmp_path, reuse_fakes):
    G, D = (net.double() for net in toys.build(8, 1, 0))
    g_optimizer, d_optimizer = (torch.optim.SGD(net.parameters(), lr=0.01) for net in (G, D))
    batches = Batches(gan_ddp.load_dataset("toys:Stripes", 8), 0, 12, slice(None), False, "cpu", torch.float64)
    for step in range(1, 7):
        reals, fakes = batches.at((step - 1) * 12)["target"], G(Draws((0, step, "g"), 12).normal(6).double())
        g_optimizer.zero_grad()
        F.softplus(D(reals) - D(fakes)).mean().backward()
        g_optimizer.step()
        fakes = fakes if reuse_fakes else G(Draws((0, step, "d1"), 12).normal(6).double())
        d_optimizer.zero_grad()
        F.softplus(D(fakes.detach()) - D(reals)).mean().backward()
        d_optimizer.step()
    expected = {"generator": G.state_dict(), "discriminator": D.state_dict()}
    options = [
        *optimizer_overrides("sgd"),
        "loss.name=relativistic",
        f"train={{g_first: true, reuse_fakes: {reuse_fakes}}}",
    ]
    for replay in (False, True):
        split = [f"train={{replay: {replay}, micro_batch_size: 4}}"]
        assert_same_weights(
            train(tmp_path / str(replay), *options, *split, ranks=2, base=EXACT), expected, 1e-9, expected
        )


def penalties(*names, every=1):
    strength = {"r1": "gamma", "r2": "gamma"}
    return [f"loss.regularizers.{name}={{{strength.get(name, 'weight')}: 1.5, every: {every}}}" for name in names]


ALL_PENALTIES = ("gradient_penalty", "r1", "r2", "path_length", "lecam")
DCGAN = ["model.name=dcgan", "model.args.width=2", "data.source=builtin:fashion", "data.resolution=16"]
OBJECTIVES = {
    "hinge, r1": ["loss.name=hinge", *penalties("r1")],
    "least squares, lecam, path length": ["loss.name=least_squares", *penalties("lecam", "path_length")],
    "wasserstein, gradient penalty": ["loss.name=wasserstein", *penalties("gradient_penalty")],
    "relativistic, r1, r2": ["loss.name=relativistic", *penalties("r1", "r2")],
    **{f"lazy {name}": penalties(name, every=2) for name in ALL_PENALTIES},
    "a shrunken batch for path length": ["loss.regularizers.path_length.batch_shrink=3"],
    "ada": ["augment={name: ada, probability: 0.5, ramp_images: 200, every: 2}", "data.flip=true", *penalties("r1")],
    "diffaugment": ["augment.name=diffaugment", *penalties("r2")],
    "an unused parameter": ["model.args.spare=true", *penalties("r1", every=2)],
}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_two_ranks_follow_the_gradients_of_one(tmp_path, objective):
    # Under plain SGD, equal weights mean equal gradients.
    recipe = [*optimizer_overrides("sgd"), *OBJECTIVES[objective]]
    alone = train(tmp_path / "1", *recipe, base=EXACT)
    together = train(tmp_path / "2", *recipe, "train.micro_batch_size=4", ranks=2, base=EXACT)
    assert_same_weights(together, alone, 1e-12, nets=("generator", "discriminator", "objective"))
    assert not torch.equal(alone["generator"]["layers.0.weight"].float(), toys.build(8, 1, 0)[0].layers[0].weight)


def test_synchronised_batch_norm_makes_dcgan_exact_under_penalties(tmp_path):
    recipe = [*DCGAN, "data.conditional=true", *optimizer_overrides("sgd"), *penalties("r1", "gradient_penalty")]
    alone = train(tmp_path / "1", *recipe, base=EXACT)
    assert_same_weights(train(tmp_path / "2", *recipe, ranks=2, base=EXACT), alone, 1e-9)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(
            train(tmp_path / "local", *recipe, "train.sync_batchnorm=false", ranks=2, base=EXACT), alone, 1e-9
        )


def test_a_lazy_penalty_is_multiplied_by_its_interval(tmp_path):
    still = ["train.steps=3", *optimizer_overrides("sgd", lr=0.0), "log.every=1", "loss.name=hinge"]
    train(tmp_path / "lazy", *still, *penalties("r1", every=3), base=EXACT)
    *early, lazy = metrics(tmp_path / "lazy")
    train(tmp_path / "none", *still, base=EXACT)
    _, D = (net.double() for net in toys.build(8, 1, 0))
    reals = Batches(gan_ddp.load_dataset("toys:Stripes", 8), 0, 12, slice(None), False, "cpu", torch.float64).at(24)[
        "target"
    ]
    (slope,) = torch.autograd.grad(D(reals.requires_grad_()).sum(), reals, create_graph=True)
    penalty = 1.5 / 2 * slope.square().sum() / 12
    gradients = torch.autograd.grad(3 * penalty, list(D.parameters()), allow_unused=True, materialize_grads=True)
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert all("penalty/r1" not in line for line in early)
    assert lazy["penalty/r1"] == pytest.approx(penalty.item())
    assert lazy["grad_norm/d"] == pytest.approx((metrics(tmp_path / "none")[-1]["grad_norm/d"] + norm) / 2)


def test_compressed_gradients_stay_close(tmp_path):
    recipe = optimizer_overrides("sgd")
    plain = train(tmp_path / "plain", *recipe, ranks=2)
    compressed = train(tmp_path / "bf16", *recipe, "strategy.compress_gradients=true", ranks=2)
    assert_same_weights(compressed, plain, 1e-3)
    assert not torch.equal(compressed["generator"]["layers.0.weight"], plain["generator"]["layers.0.weight"])


def count_reduced_numbers(overrides):
    """Print how many floats each step all-reduces, as gloo itself reports them."""
    from gan_ddp.training.trainer import Trainer

    train_step = Trainer.train_step

    def counted(trainer, step):
        with torch.profiler.profile(record_shapes=True) as profile:
            train_step(trainer, step)
        events = [event for event in profile.events() if event.name.startswith("gloo:")]
        assert {event.name for event in events} <= {"gloo:all_reduce"}
        print(f"reduced {sum(shape[0] for event in events for shape in event.input_shapes if shape)};", flush=True)

    Trainer.train_step = counted
    gan_ddp.train(gan_ddp.load_config(None, overrides))


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("micro_batch_size", [6, 2])
def test_a_step_reduces_one_copy_of_each_gradient(tmp_path, micro_batch_size, replay):
    overrides = [*TOY, "model.args.norm=true", "train={steps: 3, sync_batchnorm: false}", f"run.dir={tmp_path}"]
    overrides += [f"train.micro_batch_size={micro_batch_size}", f"train.replay={replay}"]
    output = Job(count_reduced_numbers, overrides, ranks=2).expect(0)
    size = sum(weight.numel() for net in toys.build(8, 1, 0, norm=True) for weight in net.parameters())
    assert output.count(f"reduced {size};") == 2 * 3, output
