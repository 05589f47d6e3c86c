import pytest
import torch
from saved_models import PETS, command, save_run, varied_nets
from torch import nn

from gan_ddp.errors import UserError
from gan_ddp.storage.fine_tuning import initialise_from
from gan_ddp.training.frozen_weights import freeze_first_layers

NAMES = ["dcgan", "wgan_gp", "sngan", "biggan", "stylegan2", "r3gan"]


def same_weights(new, old):
    return all(torch.equal(tensor, old.state_dict()[name]) for name, tensor in new.state_dict().items())


def test_the_same_nets_are_loaded_whole_and_quietly(tmp_path, capsys):
    old, new = save_run(tmp_path, classes=PETS), varied_nets(classes=PETS, width=4)
    initialise_from(str(tmp_path), new._asdict(), PETS, False)
    assert all(map(same_weights, new, old))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("classes", [["fox", "owl", "cat"], ["fox", "owl", "yak", "cat", "emu"]], ids=["3", "5"])
def test_known_classes_keep_their_images_and_scores_under_new_labels(name, classes, tmp_path, capsys):
    old, new = save_run(tmp_path, name, PETS), varied_nets(name, classes, width=4)
    initialise_from(str(tmp_path), new._asdict(), classes, False)
    z = torch.randn(4, old.generator.latent_dim)
    old_labels, new_labels = (torch.tensor([names.index("fox"), names.index("cat")] * 2) for names in (PETS, classes))
    images = old.generator(z, old_labels)
    torch.testing.assert_close(new.generator(z, new_labels), images, atol=1e-4, rtol=1e-4)
    if name not in ("sngan", "biggan"):  # Their spectral norm is taken over all classes' embeddings.
        torch.testing.assert_close(new.discriminator(images, new_labels), old.discriminator(images, old_labels))
    assert "the class weights of owl" in capsys.readouterr().err


@pytest.mark.parametrize(("old_classes", "new_classes"), [(PETS, []), ([], PETS)])
def test_classes_can_be_added_or_dropped(old_classes, new_classes, tmp_path, capsys):
    old, new = save_run(tmp_path, classes=old_classes), varied_nets(classes=new_classes, width=4)
    initialise_from(str(tmp_path), new._asdict(), new_classes, False)
    assert torch.equal(new.generator.project.weight[:, :100], old.generator.project.weight[:, :100])
    assert torch.equal(new.discriminator.stem.weight, old.discriminator.stem.weight)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "Not loaded" in line)
    assert "planes.weight" in warning


def test_layers_of_another_shape_are_reported_and_keep_their_fresh_weights(tmp_path, capsys):
    old, new, fresh = save_run(tmp_path), varied_nets(channels=1, width=4), varied_nets(channels=1, width=4)
    initialise_from(str(tmp_path), new._asdict(), [], False)
    assert same_weights(new.generator.convs[0], old.generator.convs[0])
    assert same_weights(new.generator.convs[1], fresh.generator.convs[1])
    report = capsys.readouterr().err
    assert "generator, being absent or of another shape: convs.1.weight." in report
    assert "discriminator, being absent or of another shape: stem.weight." in report


def test_an_export_starts_the_generator_alone(tmp_path, capsys):
    old, new = save_run(tmp_path), varied_nets(width=4)
    command("export", tmp_path, "--out", tmp_path / "model.safetensors")
    initialise_from(str(tmp_path / "model.safetensors"), new._asdict(), [], False)
    assert same_weights(new.generator, old.generator)
    assert "holds no discriminator" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "width"), [("dcgan", 6), ("sngan", 4)])
def test_a_model_of_which_nothing_fits_is_refused(name, width, tmp_path):
    save_run(tmp_path)
    with pytest.raises(UserError, match=r"No layer.*model.name=dcgan.*'width': 4"):
        initialise_from(str(tmp_path), varied_nets(name, width=width)._asdict(), [], False)


def test_matching_classes_imports_a_stored_path_only_when_trusted(tmp_path):
    save_run(tmp_path, "gan_ddp.models.generation.dcgan:build", PETS)
    with pytest.raises(UserError, match=r"run\.trust_code=true"):
        initialise_from(str(tmp_path), varied_nets(classes="ab", width=4)._asdict(), ["a", "b"], False)


def frozen(net):
    return {name for name, parameter in net.named_parameters() if not parameter.requires_grad}


def test_a_layer_is_frozen_with_its_bias_and_normalisation_but_no_embedding():
    spectral = nn.utils.parametrizations.spectral_norm
    net = nn.Sequential(nn.Embedding(2, 2), spectral(nn.Conv2d(1, 2, 1)), nn.BatchNorm2d(2), nn.Linear(2, 1))
    freeze_first_layers(net, 0)
    assert not frozen(net)
    freeze_first_layers(net, 1)
    assert frozen(net) == {"1.bias", "1.parametrizations.weight.original", "2.weight", "2.bias"}
    with pytest.raises(UserError, match=r"has 2 layers.*1 or fewer"):
        freeze_first_layers(net, 2)


@pytest.mark.parametrize("name", NAMES)
def test_the_first_layer_of_every_zoo_discriminator_is_the_one_that_sees_the_image(name):
    discriminator = varied_nets(name, PETS, width=4).discriminator
    freeze_first_layers(discriminator, 1)
    (kernel,) = (weight for weight in discriminator.parameters() if weight.ndim > 1 and not weight.requires_grad)
    assert kernel.shape[1] == 3
