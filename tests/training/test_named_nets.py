"""Further nets, trained and frozen, and the settings that go by a net's name."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import toys
from launching import TOY, Job, assert_identical, assert_same_weights, kill_and_resume, latest, metrics, start_python
from torch import nn

import gan_ddp
from examples import distillation
from gan_ddp.cli.main import main
from gan_ddp.config.schema import ROLES, ModelConfig
from gan_ddp.errors import UserError
from gan_ddp.models import get_model

pytestmark = pytest.mark.slow

NETS = ("generator", "discriminator", "generator_ema", "net/critic", "net/teacher")
EXACT = [*TOY, "train={precision: fp64, steps: 4}", "optim.critic={lr: 0.01, clip_norm: 0.05}"]
EXACT += ["optim.discriminator.clip_norm=0.1", "train.d_warmup_steps=1"]


class Distil(gan_ddp.tasks.Generate):
    def generator_terms(self, scene):
        return {"pleasing": scene.nets["critic"](scene.fakes).square().mean()}

    def critic_terms(self, scene):
        return {"fit": F.mse_loss(scene.nets["critic"](scene.fakes), scene.nets["teacher"](scene.fakes))}


def further_nets(seed=0):
    torch.manual_seed(seed)
    critic = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.Conv2d(2, 1, 3))
    return {"critic": critic, "teacher": nn.Sequential(nn.Conv2d(1, 1, 5), nn.BatchNorm2d(1), nn.Dropout())}


def train(folder, *overrides, recipe=None, **objects):
    gan_ddp.train(gan_ddp.load_config(recipe, [*overrides, f"run.dir={folder}"]), **objects)
    return latest(folder)


def with_nets_that_differ_by_rank(overrides):
    nets = further_nets(seed=int(os.environ.get("RANK", 0)))
    gan_ddp.train(gan_ddp.load_config(None, overrides), nets=nets, task=Distil())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *EXACT, nets=further_nets(), task=Distil())


def test_a_further_net_learns_as_in_a_plain_loop_and_a_frozen_one_does_not(tmp_path):
    nets, (G, _) = further_nets(), toys.build(8, 1, 0)
    critic, teacher = (copy.deepcopy(net).double() for net in nets.values())
    seen = []

    class Watched(Distil):
        def generator_terms(self, scene):
            return {}

        def critic_terms(self, scene):
            seen.append(scene.batch.latents)
            return super().critic_terms(scene)

    rates = ["optim.generator.lr=0", "optim.critic={name: sgd, lr: 0.5, clip_norm: 0.05}"]
    schedule = "schedule={name: exponential, factor: 0.5}"
    saved = train(tmp_path, *TOY, "train={precision: fp64, steps: 3}", *rates, schedule, nets=nets, task=Watched())

    for step, latents in enumerate(seen[-3:]):
        fakes = G.double()(latents).detach()
        F.mse_loss(critic(fakes), teacher.eval()(fakes)).backward()
        norm = torch.cat([weight.grad.flatten() for weight in critic.parameters()]).norm()
        assert norm > 0.05
        for weight in critic.parameters():
            weight.data -= 0.5 * 0.5**step * weight.grad * 0.05 / norm
            weight.grad = None
    torch.testing.assert_close(saved["net/critic"], critic.state_dict())
    torch.testing.assert_close(nets["critic"].state_dict(), critic.state_dict())
    assert_identical(saved["net/teacher"], teacher.state_dict())
    assert {"loss/fit", "lr/critic", "grad_norm/critic"} <= metrics(tmp_path)[-1].keys()


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("zero", 2), ("fsdp", 2), ("ps", 3), ("rpc", 2)])
def test_ranks_equal_one_under_every_synchronous_strategy(tmp_path, alone, strategy, ranks):
    overrides = [*EXACT, f"run.dir={tmp_path}", f"strategy.name={strategy}"]
    Job(with_nets_that_differ_by_rank, [*overrides, "train.steps=2"], ranks=ranks).expect(0)
    Job(with_nets_that_differ_by_rank, overrides, ranks=ranks).expect(0)
    found, expected = ({net: dict(each[net]) for net in NETS} for each in (latest(tmp_path), alone))
    for state in (found, expected) if strategy in ("ps", "rpc") else ():  # A server hears of a net at its own updates.
        state["net/critic"] = {name: each for name, each in state["net/critic"].items() if "running" not in name}
    assert_same_weights(found, expected, 1e-7, NETS)


def test_a_redis_worker_takes_the_servers_frozen_net(tmp_path, alone):
    Job(with_nets_that_differ_by_rank, [*EXACT, f"run.dir={tmp_path}", "strategy.name=redis"], ranks=2).expect(0)
    assert_same_weights(latest(tmp_path), alone, 1e-7, NETS)


def test_a_killed_run_resumes_with_its_own_frozen_net_and_replays(tmp_path, alone):
    resumed = kill_and_resume(tmp_path / "killed", *EXACT, "train.replay=true", nets=further_nets(), task=Distil())
    assert_identical(*({net: each[net] for net in (*NETS, "strategy")} for each in (resumed, alone)))
    train(tmp_path / "other", *EXACT, "train.steps=2", nets=further_nets(), task=Distil())
    assert_same_weights(train(tmp_path / "other", *EXACT, nets=further_nets(1), task=Distil()), alone, 0, NETS)
    with pytest.raises(UserError, match="further nets: critic, teacher -> critic, spare, teacher"):
        train(tmp_path / "other", *EXACT, nets=further_nets() | {"spare": nn.Identity()}, task=Distil())
    tuned = train(
        tmp_path / "tuned",
        *EXACT,
        "train.steps=1",
        f"run.init_from={tmp_path / 'other'}",
        nets=further_nets(1),
        task=Distil(),
    )
    assert torch.equal(tuned["net/critic"]["0.weight"], alone["net/critic"]["0.weight"])  # D is warming up.
    assert not torch.equal(tuned["net/teacher"]["0.weight"], alone["net/teacher"]["0.weight"])


def test_the_distillation_example_keeps_every_promise(tmp_path):
    small = ["train={steps: 3, batch_size: 4, precision: fp64, threads: 1}", "eval.every=0", "model.args.width=4"]

    def run(name, *overrides, ranks=1):
        Job(seeded_example, [*small, f"run.dir={tmp_path / name}", *overrides], ranks=ranks).expect(0)
        return {net: latest(tmp_path / name)[net] for net in NETS}

    whole = run("whole")
    run("halves", "train.steps=1")
    assert_identical(run("halves", "train.replay=true"), whole)
    assert_same_weights(run("two", ranks=2), whole, 1e-7, NETS)


def seeded_example(overrides):
    torch.manual_seed(0)
    distillation.main(overrides)


class ByParts(Distil):
    def critic_terms(self, scene):
        return {"fit": scene.nets["critic"][0](scene.fakes).square().mean()}


def test_a_net_of_which_only_a_part_is_called_is_averaged_too(tmp_path):
    options = [*EXACT, "train.micro_batch_size=3"]
    for ranks in (1, 2):
        start_python(
            tmp_path / str(ranks),
            *options,
            ranks=ranks,
            nets=further_nets() | {"critic": torch.nn.Sequential(further_nets()["critic"][0])},
            task=ByParts(),
        ).expect(0)
    assert_same_weights(latest(tmp_path / "2"), latest(tmp_path / "1"), 1e-8, NETS)


def test_what_one_launch_freezes_the_next_may_train(tmp_path):
    G, D = toys.build(8, 1, 0)
    first = train(tmp_path, *TOY, "train.steps=1", "run.freeze=generator.layers.0", generator=G, discriminator=D)
    later = train(tmp_path, *TOY, "train.steps=2", "run.freeze=[]", generator=G, discriminator=D)
    assert not torch.equal(first["generator"]["layers.0.weight"], later["generator"]["layers.0.weight"])


def test_one_nets_arguments_go_over_the_models(tmp_path):
    options = ["data.resolution=16", "train={steps: 1, batch_size: 4}", "eval.every=0"]
    saved = train(
        tmp_path / "a",
        *options,
        "model.args={width: 4, latent_dim: 5}",
        "model.discriminator.args.width=2",
        recipe="dcgan",
    )
    G, _ = get_model("dcgan", 16, 1, width=4, latent_dim=5)
    G.load_state_dict(saved["generator"])
    get_model("dcgan", 16, 1, width=2)[1].load_state_dict(saved["discriminator"])
    tuned = train(tmp_path / "b", *options, f"run.init_from={tmp_path / 'a'}", "model.discriminator.args.width=3")
    assert tuned["config"]["model"]["discriminator"]["args"] == {"width": 3, "latent_dim": 5}


class Clashing(Distil):
    def generator_terms(self, scene):
        return {"fit": scene.fakes.mean()}


class Idle(Distil):
    def critic_terms(self, scene):
        return {"fit": scene.nets["teacher"](scene.fakes).mean()}


@pytest.mark.parametrize(
    ("change", "task", "override", "message"),
    [
        ({"g": nn.Identity()}, Distil, None, "cannot be called 'g'"),
        ({"critic": None, "crytic": nn.Conv2d(1, 1, 1)}, Distil, None, "critic_terms is for no net.*'crytic'"),
        ({"critic": nn.Identity()}, Distil, None, "critic has no weights"),
        ({"teacher": "a path"}, Distil, None, "teacher must be a bare nn.Module"),
        ({"teacher": nn.LazyConv2d(1, 5)}, Distil, None, "lazy layers, and the teacher"),
        (dict.fromkeys(["critic", "teacher"], nn.Conv2d(1, 1, 1)), Distil, None, "teacher shares weights"),
        ({}, Clashing, None, "both have a term 'fit'"),
        ({}, Idle, None, "does not depend on the critic"),
        ({}, Distil, "optim.teacher.lr=1", "no teacher_terms, so that net is frozen"),
        ({}, Distil, "optim.genrator.lr=1", "Did you mean 'generator'"),
        ({}, Distil, "loss.terms.pleasng=1", "Did you mean 'pleasing'"),
        ({}, Distil, "run.freeze=generator.layer", "Did you mean 'generator.layers'"),
        ({}, Distil, "run.freeze=[critic]", "leaves the critic nothing to train"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, change, task, override, message):
    nets = {name: net for name, net in (further_nets() | change).items() if net is not None}
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", *TOY, *filter(None, [override]), nets=nets, task=task())
    assert not (tmp_path / "run").exists()


def test_frozen_weights_stay_even_in_the_average_and_under_path_length(tmp_path):
    small = ["model.args.width=8", "data.resolution=16", "train={batch_size: 4, steps: 1}", "eval.every=0"]
    small += ["loss.regularizers.path_length.every=2", "run.freeze=[generator.mapping]"]
    first = train(tmp_path, *small, recipe="stylegan2_ada")
    later = train(tmp_path, *small, "train.steps=3", recipe="stylegan2_ada")
    for net in ("generator", "generator_ema"):
        same = {name for name in first[net] if "weight" in name and torch.equal(first[net][name], later[net][name])}
        assert same == {name for name in first[net] if "weight" in name and name.startswith("mapping.")} != set()


@pytest.mark.parametrize("order", ["train.g_first=false", "train={g_first: true, reuse_fakes: true}"])
def test_g_waits_while_d_warms_up(tmp_path, order):
    G, D = (net.state_dict() for net in toys.build(8, 1, 0))
    warm = train(tmp_path, *TOY, order, "train={d_warmup_steps: 2, steps: 2, replay: true}")
    assert_identical(warm["generator"], G)
    assert not torch.equal(warm["discriminator"]["layers.0.weight"], D["layers.0.weight"])
    joined = train(tmp_path, *TOY, "train={steps: 3, replay: true}")
    assert not torch.equal(joined["generator"]["layers.0.weight"], G["layers.0.weight"])


def test_a_terms_factor_acts_as_the_tasks_own_weight_does(tmp_path, capsys):
    options = [
        *TOY,
        "model.name=toys:build_translator",
        "data.inputs=toys:Stripes",
        "train={precision: fp64, steps: 2}",
    ]
    options += ["task={name: translate, backbone: null}"]
    by_task = train(tmp_path / "task", *options, "task.l1=25")
    assert_same_weights(train(tmp_path / "factor", *options, "loss.terms.l1=0.25"), by_task)
    assert "Terms    adversarial, l1 x0.25" in capsys.readouterr().err
    without_d = train(tmp_path / "none", *options, "loss.terms.adversarial=0")
    assert not torch.equal(
        without_d["generator"]["0.weight"], train(tmp_path / "usual", *options)["generator"]["0.weight"]
    )


def lone_discriminator(resolution, channels, num_classes, width: int = 3):
    print("building D")
    return nn.Sequential(nn.Conv2d(channels, width, 4, 2), nn.SiLU(), nn.Conv2d(width, 1, 1))


def test_nets_of_two_models_train_together_and_loading_builds_only_g(tmp_path, capsys):
    common = ["data.resolution=16", "train={steps: 1, batch_size: 4}", "eval.every=0"]
    own = [
        "model.generator={name: sngan, args: {width: 4}}",
        "model.discriminator.name=test_named_nets:lone_discriminator",
    ]
    saved = train(tmp_path / "run", *common, *own, "model.discriminator.args.width=5")
    assert saved["discriminator"]["0.weight"].shape[0] == 5 and capsys.readouterr().out.count("building D") == 1

    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "g.safetensors")]) == 0
    assert gan_ddp.load_generator(tmp_path / "g.safetensors")(torch.randn(1, 128)).shape == (1, 1, 16, 16)
    assert "building D" not in capsys.readouterr().out

    with pytest.raises(UserError, match=r"lone_discriminator.*trust"):
        train(tmp_path / "tuned", *common, f"run.init_from={tmp_path / 'run'}")
    tuned = train(tmp_path / "tuned", *common, f"run.init_from={tmp_path / 'run'}", "run.trust_code=true")
    models = [ModelConfig(**each["config"]["model"]) for each in (tuned, saved)]
    assert all(models[0].of(role) == models[1].of(role) for role in ROLES)
    other_d = train(
        tmp_path / "other",
        *common,
        f"run.init_from={tmp_path / 'g.safetensors'}",
        "model.discriminator={name: dcgan, args: {width: 2}}",
    )
    assert other_d["generator"].keys() == saved["generator"].keys()


class Viewing(nn.Module):
    role = "generator"

    def forward(self, scene):
        return (scene.fakes.view(len(scene.fakes), -1) - scene.reals.view(len(scene.reals), -1)).abs().mean()


def test_a_users_term_may_view_what_the_zoo_makes(tmp_path):
    options = [
        "data={resolution: 16, channels: 3}",
        "model.args.width=4",
        "train={steps: 1, batch_size: 4}",
        "eval.every=0",
    ]
    train(tmp_path, *options, "loss.regularizers.flat.name=test_named_nets:Viewing", recipe="dcgan")
    assert metrics(tmp_path)[-1]["penalty/flat"] > 0
