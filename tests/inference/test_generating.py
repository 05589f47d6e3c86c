"""`sample`, `interpolate`, `mix` and `project`, through the command line."""

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageSequence
from saved_models import PETS, command, latent, levels, read_png, save_run

from gan_ddp.data import to_float
from gan_ddp.inference.interpolation import latent_loop
from gan_ddp.inference.latents import Latent
from gan_ddp.inference.sampling import parse_seeds
from gan_ddp.inference.styles import to_styles
from gan_ddp.models.perceptual import Perceptual
from gan_ddp.storage.loading import Model, load_model
from gan_ddp.storage.runs.checkpoint_file import read_checkpoint, write_checkpoint
from gan_ddp.storage.runs.pictures import save_png


def test_seeds_are_numbers_and_inclusive_ranges():
    assert parse_seeds("7, 0-2,4294967295") == [7, 0, 1, 2, 2**32 - 1]


@pytest.mark.parametrize("name", ["dcgan", "stylegan2"])
def test_a_seed_gives_one_image_alone_in_a_range_and_in_python(name, tmp_path):
    generator = save_run(tmp_path, name, PETS).generator
    assert command("sample", tmp_path, "--seeds", "0-5", "--out", tmp_path / "range", "--grid") == 0
    assert command("sample", tmp_path, "--seeds", "4", "--out", tmp_path / "alone") == 0
    files = sorted((tmp_path / "range").iterdir())
    assert [file.name for file in files] == ["grid.png", *(f"seed-00000{seed}.png" for seed in range(6))]
    assert len({file.read_bytes() for file in files}) == 7
    assert (tmp_path / "alone/seed-000004.png").read_bytes() == files[5].read_bytes()
    expected = levels(generator(latent(generator, 4), torch.tensor([1])))[0]
    assert torch.equal(read_png(files[5]), expected)
    assert torch.equal(read_png(files[0])[:, 19:35, 19:35], expected)  # Row 1, and the column of class 1.


@pytest.mark.parametrize(
    ("classes", "word", "label"), [(PETS, "fox", 2), (PETS, "Dog", 1), (PETS, "2", 2), (["10", "2", "7"], "2", 1)]
)
def test_a_class_is_chosen_by_name_or_else_by_index(classes, word, label, tmp_path):
    generator = save_run(tmp_path, classes=classes).generator
    command("sample", tmp_path, "--seeds", "0", "--class", word, "--out", tmp_path)
    expected = generator(latent(generator, 0), torch.tensor([label]))
    assert torch.equal(read_png(tmp_path / "seed-000000.png"), levels(expected)[0])


@pytest.mark.parametrize("name", ["dcgan", "biggan", "stylegan2"])
def test_truncation_is_the_models_own_or_else_scales_the_latent(name, tmp_path):
    generator = save_run(tmp_path, name).generator
    command("sample", tmp_path, "--seeds", "3", "--truncation", "0.5", "--out", tmp_path)
    z = latent(generator, 3)
    expected = generator(0.5 * z) if name == "dcgan" else generator.truncated(z, None, 0.5)
    assert torch.equal(read_png(tmp_path / "seed-000003.png"), levels(expected)[0])
    assert not torch.equal(levels(expected), levels(generator(z)))


def test_other_data_is_saved_as_an_array_and_a_seed_fixes_the_generators_own_noise(tmp_path, capsys):
    save_run(tmp_path, "saved_models:point_nets")
    for seeds in ("0-4", "3"):
        assert command("sample", tmp_path, "--trust-code", "--seeds", seeds, "--out", tmp_path / seeds) == 0
    many, one = (np.load(tmp_path / seeds / "samples.npy") for seeds in ("0-4", "3"))
    assert many.shape == (5, 2)
    assert (many[3] == one[0]).all()
    assert command("interpolate", tmp_path, "--trust-code", "--out", tmp_path / "tour.gif") == 2
    assert "is for images" in capsys.readouterr().err


@pytest.mark.parametrize("count", [2, 3, 6])
def test_the_latent_loop_is_closed_smooth_and_keeps_the_latents_length(count):
    keys = torch.randn(count, 2000, generator=torch.Generator().manual_seed(0))
    path = latent_loop(keys, 100)
    torch.testing.assert_close(path[::100], keys)
    assert (path.std(dim=1) - 1).abs().max() < 0.06
    velocity = path.roll(-1, dims=0) - path
    turn = velocity.roll(-1, dims=0) - velocity
    assert velocity.norm(dim=1).max() < 0.04 * keys[0].norm()
    assert turn.norm(dim=1).max() < 0.1 * velocity.norm(dim=1).max()


@pytest.mark.parametrize(("file", "channels"), [("tour.gif", 1), ("tour.webp", 3)])
def test_an_animation_visits_its_seeds_images(file, channels, tmp_path):
    generator = save_run(tmp_path, classes=PETS, channels=channels).generator
    words = ["--seeds", "5,1,2", "--class", "cat", "--frames", "4", "--out", tmp_path / file]
    assert command("interpolate", tmp_path, *words) == 0
    with Image.open(tmp_path / file) as animation:
        assert animation.info["loop"] == 0
        frames = [torch.tensor(np.array(frame.convert("RGB"))) for frame in ImageSequence.Iterator(animation)]
    assert len(frames) == 12
    for frame, seed in zip(frames[::4], (5, 1, 2), strict=True):
        expected = levels(generator(latent(generator, seed), torch.tensor([0])))[0]
        assert (frame.permute(2, 0, 1).int() - expected).abs().max() <= 1


@pytest.mark.parametrize("name", ["dcgan", "stylegan2"])
@pytest.mark.slow
def test_projection_recovers_an_image_that_the_generator_can_make(name, tmp_path, capsys):
    generator = save_run(tmp_path, name, PETS, latent_dim=8).generator
    target = levels(generator(latent(generator, 99), torch.tensor([2])))[0]
    save_png(target, tmp_path / "photo.png")

    def error_after(steps):
        options = "--steps", steps, "--out", tmp_path / "out", "--perceptual", "none"
        assert command("project", tmp_path, tmp_path / "photo.png", *options) == 0
        return (read_png(tmp_path / "out/projected.png").float() - target).square().mean().sqrt()

    assert error_after(1) > 2.5 * error_after(100)
    assert torch.equal(read_png(tmp_path / "out/target.png"), target)
    found = safetensors.torch.load_file(tmp_path / "out/latent.safetensors")
    again = generator(found["z"], found["labels"]) if name == "dcgan" else generator.synthesize(found["w"])
    assert torch.equal(levels(again)[0], read_png(tmp_path / "out/projected.png"))
    assert name != "dcgan" or "Class: fox" in capsys.readouterr().out


@pytest.mark.slow
def test_projection_lowers_the_perceptual_distance_and_never_swaps_it(tmp_path, monkeypatch, capsys):
    def offline(*_, **__):
        raise OSError("offline")

    def project(*options):
        options = "--steps", 20, "--out", tmp_path / "out", *options
        assert command("project", tmp_path, tmp_path / "photo.png", *options) == 0
        return to_float(read_png(tmp_path / "out/projected.png"))[None]

    generator = save_run(tmp_path).generator
    save_png(target := levels(generator(latent(generator, 99)).flip(3))[0], tmp_path / "photo.png")
    by_pixels, by_both = project("--perceptual", "none"), project("--perceptual", "resnet18")
    distances = Perceptual("resnet18", distance="lpips")(torch.cat([by_both, by_pixels]), to_float(target)[None])
    assert distances[0] < distances[1]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert command("project", tmp_path, tmp_path / "photo.png", "--out", tmp_path / "out") == 2
    assert "--perceptual-weights" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "code"), [("dcgan", "z"), ("stylegan2", "w")])
@pytest.mark.slow
def test_a_projected_latent_is_sampled_as_it_was_found(name, code, tmp_path, capsys):
    save_run(tmp_path, name, PETS)
    for folder, pet in [("a/found", "dog"), ("b/found", "fox")]:
        Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 9).save(tmp_path / "photo.png")
        options = "--steps", 2, "--perceptual", "none", "--class", pet, "--out", tmp_path / folder
        assert command("project", tmp_path, tmp_path / "photo.png", *options) == 0
    first, second = tmp_path / "a/found", tmp_path / "b/found/latent.safetensors"
    for spelling in ([first, second], [f"{first},{second}"], [first, "--latents", second]):
        assert command("sample", tmp_path, "--latents", *spelling, "--out", tmp_path / "out") == 0
        one, other = sorted((tmp_path / "out").iterdir())
        assert (one.name, other.name) == ("latent-found.png", "latent-found~2.png")
        assert torch.equal(read_png(one), read_png(first / "projected.png"))
        assert torch.equal(read_png(other), read_png(second.parent / "projected.png"))
    status = command("sample", tmp_path, "--latents", first, "--class", "cat", "--out", tmp_path / "cat")
    if code == "w":
        assert status == 2 and "hold another class" in capsys.readouterr().err
    else:
        assert not torch.equal(read_png(tmp_path / "cat/latent-found.png"), read_png(one))


@pytest.mark.parametrize("name", ["stylegan2", "stylegan3_t"])
def test_each_row_of_a_file_of_styles_is_truncated_as_its_seed_is(name, tmp_path):
    generator = save_run(tmp_path, name, PETS).generator
    z, labels = torch.cat([latent(generator, 1), latent(generator, 2)]), torch.tensor([1, 2])
    safetensors.torch.save_file({"w": generator.styles(z, labels), "labels": labels}, tmp_path / "mine.safetensors")
    options = "--latents", tmp_path / "mine.safetensors", "--seeds", "1,2", "--truncation", 0.4
    assert command("sample", tmp_path, *options, "--out", tmp_path / "out") == 0
    images = torch.stack([read_png(file) for file in sorted((tmp_path / "out").iterdir())]).int()
    assert len(images) == 4 and (images[:2] - images[2:]).abs().max() <= 1


@pytest.mark.parametrize(("options", "layers"), [([], [0, 1, 2]), (["--layers", "1,4-5"], [1, 4, 5])])
def test_a_mixed_cell_has_its_rows_styles_with_some_of_its_columns(options, layers, tmp_path):
    generator = save_run(tmp_path, "stylegan2", PETS).generator
    assert command("mix", tmp_path, "--rows", "1,2,3", "--columns", "4,5", "--out", tmp_path / "a.png", *options) == 0
    cells = read_png(tmp_path / "a.png").unfold(1, 18, 18).unfold(2, 18, 18)[..., 1:-1, 1:-1].permute(1, 2, 0, 3, 4)
    assert cells.shape[:2] == (4, 3) and not cells[0, 0].any()
    w = {seed: generator.styles(latent(generator, seed), torch.tensor([seed % 3])) for seed in (3, 4)}
    mixed = torch.stack([w[4 if layer in layers else 3][:, layer] for layer in range(6)], dim=1)
    for cell, styles in [(cells[3, 0], w[3]), (cells[0, 1], w[4]), (cells[3, 1], mixed)]:
        assert torch.equal(cell, levels(generator.synthesize(styles))[0])
    assert len(cells.flatten(0, 1).unique(dim=0)) == 12


def test_a_users_styles_are_pulled_toward_their_measured_mean():
    class Styled(torch.nn.Module):
        latent_dim = 2

        def styles(self, z, labels):
            return (z + 5)[:, None].repeat(1, 3, 1)

    model = Model(Styled(), load_model("fashion").description, torch.device("cpu"))
    styles = to_styles(model, Latent("", torch.full((1, 2), 2.0), 0, 0), truncation=0.5)
    torch.testing.assert_close(styles.code, torch.full((1, 3, 2), 6.0), atol=0.05, rtol=0)


@pytest.mark.slow
def test_a_mistyped_class_among_thousands_gets_a_short_message(tmp_path, capsys):
    save_run(tmp_path, classes=[f"Species {number}" for number in range(10_000)])
    for word, message in [("dog", "more."), ("SPECIES 77x", "Did you mean 'Species 77'?")]:
        assert command("sample", tmp_path, "--class", word, "--out", tmp_path) == 2
        printed = capsys.readouterr().err
        assert message in printed and len(printed) < 500


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    z = latent(save_run(folder / "pets", classes=PETS).generator, 0)
    save_run(folder / "plain")
    save_run(folder / "styled", "stylegan2")
    state = read_checkpoint(folder / "plain/checkpoints/step-00000010.pt")
    write_checkpoint(folder / "big", state | {"data": state["data"] | {"item_shape": (3, 1024, 1024)}})
    (folder / "file").write_text("text")
    (folder / "folder.png").mkdir()
    Image.new("RGB", (20, 20)).save(folder / "target.png")
    files = {"weights": {"weight": z}, "short": {"z": z[:, :3]}, "styles": {"w": z}, "bare": {"z": z}}
    for name, tensors in (files | {"eighth": {"z": z, "labels": torch.tensor([7])}, "nan": {"z": z / 0}}).items():
        safetensors.torch.save_file(tensors, folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample pets --out out --seeds 3-1", "runs backwards"),
        ("sample pets --out out --seeds a", "Cannot read the seeds"),
        ("sample pets --out out --seeds 4294967296", "too large"),
        ("sample pets --out out --seeds 0-4000000000", "Ask for fewer"),
        ("sample pets --out out --seeds 0-9999 --grid", "A grid holds"),
        ("sample pets --out out --class doge", "Did you mean 'dog'"),
        ("sample pets --out out --class 3", "0 to 2"),
        ("sample plain --out out --class dog", "has no classes"),
        ("sample pets --out out --truncation nan", "--truncation is nan"),
        ("sample pets --out file/below", "Cannot write in file/below"),
        ("sample big --out out --seeds 0-4095 --grid", "more than 500,000,000 pixels"),
        ("sample pets --out out --latents missing", "no latents at 'missing'"),
        ("sample pets --out out --latents file", "not a safetensors file"),
        ("sample pets --out out --latents weights.safetensors", "no latent named z or w"),
        ("sample pets --out out --latents short.safetensors", "shape (1, 3)"),
        ("sample pets --out out --latents styles.safetensors", "this model has none"),
        ("sample pets --out out --latents bare.safetensors", "Give --class"),
        ("sample pets --out out --latents eighth.safetensors", "this model's 3 classes"),
        ("sample pets --out out --latents nan.safetensors", "not finite"),
        ("mix pets --out a.png", "a style for each layer"),
        ("mix styled --out a.png --layers 0-6", "0 (coarse) to 5"),
        ("mix styled --out a.png --layers coarse", "Cannot read the layers"),
        ("mix styled --out a.png --rows 0-999999", "limit here is 4,096"),
        ("mix styled --out a.png --rows 0-99 --columns 0-99", "A grid holds"),
        ("compare pets plain --out a.png --seeds 0-4000", "A grid holds"),
        ("compare pets nowhere --out a.png", "no model at 'nowhere'"),
        ("compare pets --out a.png --images target.png", "Give --seeds"),
        ("compare pets --out folder.png", "is a folder"),
        ("interpolate pets --out a.avi", ".mp4, .gif, .webp"),
        ("interpolate pets --out a.mp4 --frames 1000000000000", "limit is 1,000,000"),
        ("interpolate pets --out a.mp4 --seeds 0-9999999", "Ask for fewer"),
        ("interpolate pets --out a.mp4 --scale 1000", "Lower --scale"),
        ("interpolate pets --out a.mp4 --fps 1000", "1 to 240"),
        ("interpolate pets --out a.gif --scale 64 --frames 1000", "write an .mp4"),
        ("interpolate pets --out a.gif --seeds 1,1", "two different seeds"),
        ("interpolate pets --out a.gif --frames 0", "at least 1"),
        ("interpolate pets --out a.gif --fps 0", "1 to 50"),
        ("project pets missing.png --out out", "Cannot read 'missing.png'"),
        ("project pets file --out out", "Cannot use 'file'"),
        ("project pets file --out out --steps 0", "at least 1"),
        ("project pets file --out out --steps 99999999999", "at most 1,000,000"),
        ("project pets target.png --out .", "would overwrite"),
        ("project pets target.png --out out --perceptual resnet", "Did you mean 'resnet18'"),
    ],
)
def test_a_mistake_gets_one_message(words, message, mistakes, monkeypatch, capsys):
    monkeypatch.chdir(mistakes)
    assert command(*words.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


@pytest.mark.parametrize("form", ["projected.npz", "layers.npy", "batch.npy", "face_w.npy", "z.npy", "dlatents.npz"])
def test_latents_of_other_tools_are_sampled(tmp_path, form, capsys):
    G = save_run(tmp_path / "run", "stylegan2").generator
    z = torch.randn(1, G.latent_dim, generator=torch.Generator().manual_seed(1))
    w = G.styles(z, None).detach()
    values = {"layers.npy": w[0], "face_w.npy": w[0, 0], "z.npy": z}.get(form, w).numpy()
    key = "w" if form == "projected.npz" else "dlatents"
    np.save(tmp_path / form, values) if form.endswith("npy") else np.savez(tmp_path / form, **{key: values, "step": 3})
    assert command("sample", tmp_path / "run", "--latents", tmp_path / form, "--out", tmp_path / "out") == 0
    torch.manual_seed(0)
    assert (read_png(next((tmp_path / "out").glob("*.png"))).int() - levels(G.synthesize(w))[0]).abs().max() <= 1
    np.save(tmp_path / "unclear.npy", z.numpy())
    assert command("sample", tmp_path / "run", "--latents", tmp_path / "unclear.npy", "--out", tmp_path / "out") == 2
    assert "may hold z or w" in capsys.readouterr().err
