import torch

import gan_ddp
from gan_ddp.data import to_float
from gan_ddp.storage.loading import PRETRAINED, read_model


def test_fashion_is_small_and_has_its_recipe():
    assert (PRETRAINED / "fashion.safetensors").stat().st_size < 3_000_000
    recipe, stored = gan_ddp.load_config(PRETRAINED / "fashion.yaml"), read_model("fashion").description
    assert (recipe.model.name, recipe.model.args, recipe.train.steps) == (stored.name, stored.args, stored.step)


def test_fashion_makes_varied_pictures_of_the_class_asked_for():
    generator, data = gan_ddp.load_generator("fashion"), gan_ddp.load_dataset("builtin:fashion", resolution=32)
    reals, real_labels = data.fetch(range(len(data)))
    labels = torch.arange(200) % 10
    images = generator(torch.randn(200, generator.latent_dim, generator=torch.Generator().manual_seed(0)), labels)
    nearest = torch.cdist(images.flatten(1), to_float(reals).flatten(1)).argmin(1)
    assert generator.class_names == data.class_names
    assert (real_labels[nearest] == labels).float().mean() > 0.7
    assert len(nearest.unique()) > 150
