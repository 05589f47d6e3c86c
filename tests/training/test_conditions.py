"""Training on measurements and tags, and using the model afterwards."""

import json

import numpy as np
import pytest
import torch
from launching import assert_identical, assert_same_weights, kill_and_resume, latest, narrowed, start, train
from PIL import Image
from torch import nn

import gan_ddp
from gan_ddp.cli.main import main
from gan_ddp.data.pixels import to_uint8
from gan_ddp.models import LabelEmbedding, get_model, list_models
from gan_ddp.models.ops.labels import take_vectors

pytestmark = pytest.mark.slow

SHORT = ["train={steps: 4, device: cpu, threads: 1, precision: fp32}", "eval={every: 4, samples: 8, features: pixels}"]
TINY = {"few_photos": {"width": 2, "backbone_side": 64}, "stylegan3_t": {"layers": 3}, "stylegan3_r": {"layers": 3}}


def save(folder, tags=("a;b", "b", "c"), factor=1):
    """Each image's grey level follows from its pressure."""
    folder.mkdir(exist_ok=True)
    rows = ["file_name,pressure,tags"]
    for number in range(24):
        Image.new("L", (16, 16), 10 * number).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{factor * (100_000 + 10 * number)},{tags[number % len(tags)]}")
    (folder / "metadata.csv").write_text("\n".join(rows))
    return [f"data.source={folder}", "data.condition=[pressure,tags]"]


def run(*words):
    return main([*map(str, words)])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conditions")
    options = [*narrowed("stylegan2_ada"), *SHORT, *save(folder / "data"), f"run.dir={folder / 'run'}"]
    assert run("train", "--config", "stylegan2_ada", *options) == 0
    return folder / "run"


@pytest.mark.parametrize("name", list_models())
def test_every_net_of_the_zoo_takes_vectors_in_any_units(name):
    def outputs(mean, scale, labels):
        torch.manual_seed(0)
        G, D = (
            take_vectors(net, mean, scale).double()
            for net in get_model(name, 16, 1, 2, **{"width": 8} | TINY.get(name, {}))
        )
        with torch.no_grad():
            for weight in [*G.parameters(), *D.parameters()]:  # Some begin at zero.
                weight.add_(0.1 * torch.randn_like(weight))
        z, x = torch.randn(4, G.latent_dim).double(), torch.randn(4, 1, 16, 16).double()
        logits = D(x, labels)
        return G(z, labels), logits[-1] if isinstance(logits, list) else logits

    labels = torch.tensor([[1.0, 0], [2, 0], [0, 0], [-1, 1]]).double()
    plain, scaled = outputs([0.0, 0], [1.0, 1], labels), outputs([1e5, 1e5], [8.0, 8], 1e5 + 8 * labels)
    torch.testing.assert_close(plain, scaled)
    for first, doubled in zip(plain, outputs([0.0, 0], [1.0, 1], 2 * labels), strict=True):
        assert not torch.allclose(first[0], doubled[0])  # Its length counts, and not only its direction.


@pytest.mark.parametrize("recipe", ["quickstart", "sngan"])
def test_two_ranks_equal_one_and_a_killed_run_resumes_replayed(tmp_path, recipe):
    options = [*narrowed(recipe), *SHORT, *save(tmp_path / "data"), "train.precision=fp64", "eval.every=0"]
    one, two = (train(tmp_path / f"on{ranks}", ranks=ranks, base=["--config", recipe, *options]) for ranks in (1, 2))
    assert_same_weights(one, two, tolerance=1e-7)
    assert_identical(
        kill_and_resume(tmp_path / "killed", *options, then=["train.replay=true"], ranks=2, recipe=recipe), two
    )


def picture(path):
    return torch.tensor(np.atleast_3d(Image.open(path)))[..., 0]


def test_sample_takes_the_datas_units_and_draws_the_rest_from_its_rows(model, tmp_path):
    export = tmp_path / "G.safetensors"
    assert run("export", model, "--out", export) == 0
    G = gan_ddp.load_generator(export)
    assert (G.class_names, G.condition_names) == ([], ["pressure", "tags=a", "tags=b", "tags=c"])
    rows = latest(model)["data"]["condition"]["rows"]
    tags = [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    assert sorted(rows) == [[100_000 + 10 * number, *tags[number % 3]] for number in range(24)]

    np.save(tmp_path / "p.npy", [100_020.0])
    cases = {
        "pressure=100100": [100_100, *rows[3][1:]],
        "tags=c,a,Pressure=100 005,5": [100_005.5, 1, 0, 1],
        f"pressure={tmp_path / 'p.npy'},tags=": [100_020, 0, 0, 0],
    }
    z = torch.randn(1, G.latent_dim, generator=torch.Generator().manual_seed(3))
    for condition, label in cases.items():
        assert run("sample", export, "--seeds", 3, "--condition", condition, "--out", tmp_path / "out") == 0
        expected = to_uint8(G(z, torch.tensor([label]).float()))[0, 0]
        assert torch.equal(picture(tmp_path / "out/seed-000003.png"), expected)
    for pressure in (100_020, np.float32(100_020), torch.tensor([100_020.0])):
        (result,) = gan_ddp.sample(export, 3, condition={"pressure": pressure, "tags": []})
        assert np.array_equal(np.atleast_3d(result)[..., 0], expected)


def test_truncation_keeps_the_condition(model):
    G, labels = gan_ddp.load_generator(model), torch.tensor([[100_000.0, 0, 1, 0], [100_230, 0, 1, 0]])
    z = torch.randn(2000, G.latent_dim)
    means = torch.stack([G.styles(z, label.expand(2000, -1)).mean(0) for label in labels])
    found = G.mapping.mean_style(labels)
    assert (found - means[:, 0]).norm() < 0.3 * (means[0, 0] - means[1, 0]).norm()


def test_the_other_commands_and_a_graph(model, tmp_path, capsys):
    assert (
        run(
            "interpolate",
            model,
            "--seeds",
            3,
            "--condition",
            "pressure=100000..100230",
            "--frames",
            2,
            "--out",
            tmp_path / "v.webp",
        )
        == 0
    )
    assert run("sample", model, "--seeds", 3, "--condition", "pressure=100230", "--out", tmp_path / "end") == 0
    with Image.open(tmp_path / "v.webp") as video:
        frames = [
            torch.tensor(np.asarray(video.seek(at) or video.convert("RGB").getchannel(0))).float() for at in (0, 2)
        ]
    end = picture(tmp_path / "end/seed-000003.png")
    assert (frames[1] - end).abs().mean() < (frames[0] - end).abs().mean() / 2

    found = ["--steps", 2, "--perceptual", "none", "--condition", "tags=c", "--out", tmp_path / "found"]
    assert run("project", model, model.parent / "data/3.png", *found) == 0
    assert run("sample", model, "--latents", tmp_path / "found", "--out", tmp_path / "again") == 0
    assert torch.equal(picture(tmp_path / "again/latent-found.png"), picture(tmp_path / "found/projected.png"))

    capsys.readouterr()
    assert (
        run("evaluate", model, "--data", model.parent / "data", "--features", "pixels", "--samples", 8, "--json") == 0
    )
    assert json.loads((said := capsys.readouterr()).out)
    assert "not from --data" not in said.err

    assert run("export", model, "--out", tmp_path / "G.pt2") == 0
    graph, G = torch.export.load(tmp_path / "G.pt2").module(), gan_ddp.load_generator(model)
    inputs = torch.randn(2, G.latent_dim), torch.tensor([[100_000.0, 0, 1, 0], [100_200, 1, 1, 0]])
    torch.testing.assert_close(graph(*inputs), G(*inputs))


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--condition", "presure=1"], 2, "Did you mean 'pressure'"),
        (["--condition", "pressure=high"], 2, "'pressure' is 'high', which is no number"),
        (["--condition", "tags=z"], 2, "unknown tag 'z'. Choose from: a, b, c."),
        (["--condition", "pressure"], 2, "as in age=30"),
        (["--class", "a"], 2, "--condition NAME=VALUE sets pressure (100000 to 100230)"),
        (["--condition", "pressure=1"], 0, "has seen only pressure from 100000 to 100230"),
    ],
)
def test_a_condition_that_the_model_cannot_follow_is_named(model, tmp_path, capsys, options, status, message):
    assert run("sample", model, "--seeds", 0, "--out", tmp_path, *options) == status
    assert message in "".join(capsys.readouterr())


def test_fine_tuning_matches_entries_by_name_and_takes_the_new_scale(model, tmp_path):
    source, _ = save(tmp_path / "data", tags=("c", "d"), factor=2)
    frozen = ["optim.generator.lr=0", "optim.discriminator.lr=0", "train.steps=1", "train.batch_size=4", "eval.every=0"]
    assert run("train", source, f"run.init_from={model}", f"run.dir={tmp_path / 'run'}", *SHORT, *frozen) == 0
    old, new = latest(model)["generator_ema"], latest(tmp_path / "run")["generator"]
    assert torch.equal(new["mapping.embed.weight"][:2], old["mapping.embed.weight"][[0, 3]])
    assert new["mapping.embed.label_mean"][0] == 200_230


def test_a_run_does_not_go_on_with_other_columns_or_tags(tmp_path):
    options = [*narrowed("quickstart"), *SHORT, *save(tmp_path / "data"), "train.steps=1", "eval.every=0"]
    train(tmp_path / "run", base=options)
    assert "data.condition" in start(tmp_path / "run", "data.condition=pressure", base=options).expect(2)
    save(tmp_path / "data", tags=("a", "b", "d"))
    assert "the data's condition" in start(tmp_path / "run", "run.changed_data=continue", base=options).expect(2)


class Shift(nn.Module):
    latent_dim = 1

    def __init__(self):
        super().__init__()
        self.embed, self.mix = LabelEmbedding(1, 4), nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x, labels):
        return self.mix(torch.cat([x, self.embed(labels)], dim=1))


def test_a_users_own_nets_learn_to_follow_a_measurement(tmp_path):
    torch.manual_seed(0)
    items = [(level[None] + 0.05 * torch.randn(1), 1e5 + 1000 * level) for level in torch.linspace(-0.8, 0.8, 200)]
    options = ["data.condition=pressure", "optim={generator.lr: 0.003, discriminator.lr: 0.01}", "eval.every=0"]
    config = gan_ddp.load_config("plain", [*SHORT, *options, "train.steps=400", f"run.dir={tmp_path}"])
    gan_ddp.train(config, generator=Shift(), discriminator=Shift(), data=items)
    G = gan_ddp.load_generator(tmp_path, generator=Shift())
    made = [G(torch.randn(100, 1), torch.full((100, 1), pressure)).mean().item() for pressure in (99_500.0, 100_500.0)]
    assert made == pytest.approx([-0.5, 0.5], abs=0.15)
