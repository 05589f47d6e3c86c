import random
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_ddp import UserError, load_dataset
from gan_ddp.data import Batches, to_float

ALL = slice(None)


@pytest.fixture(autouse=True)
def _find_own_datasets(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Image i has label i."""
    path = tmp_path_factory.mktemp("noise") / "noise.npz"
    np.savez(path, images=np.random.default_rng(0).integers(0, 256, (40, 6, 6, 3), np.uint8), labels=np.arange(40))
    return load_dataset(path, 6)


def read(data, positions, batch_size, rows=ALL, seed=0, flip=False, device="cpu", **options):
    with closing(Batches(data, seed, batch_size, rows, flip, device, **options)) as batches:
        samples = list(map(batches.at, positions))
    return [torch.cat([each[name] for each in samples]) for name in ("target", "label")]


def global_rng_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(size=st.integers(1, 50), batch_size=st.integers(1, 24), ranks=st.integers(1, 6), seed=st.integers(0, 2**40))
@pytest.mark.slow
def test_the_ranks_together_see_every_image_once_an_epoch(tmp_path_factory, size, batch_size, ranks, seed):
    path = tmp_path_factory.mktemp("sized") / "images.npz"
    np.savez(path, images=np.zeros((size, 5, 5), np.uint8), labels=np.arange(size))
    data, positions = load_dataset(path, 5), range(0, 3 * size, batch_size)
    cuts = [batch_size * rank // ranks for rank in range(ranks + 1)]
    shares = [read(data, positions, batch_size, slice(*cut), seed)[1] for cut in pairwise(cuts)]
    stream = torch.cat([share.view(len(positions), len(share) // len(positions)) for share in shares], dim=1).flatten()
    assert stream[: 3 * size].view(3, size).sort().values.tolist() == [list(range(size))] * 3


def test_the_stream_depends_on_the_seed_but_not_on_the_batch_size(noise):
    images, labels = read(noise, range(0, 120, 8), 8, flip=True)
    assert torch.equal(read(noise, range(0, 120, 15), 15, flip=True)[0], images)
    assert not torch.equal(read(noise, range(0, 120, 8), 8, seed=1)[1], labels)
    assert not torch.equal(labels[:40], labels[40:80])


def test_any_jump_gives_the_right_batch(noise):
    stream = read(noise, [0], 200, flip=True)[0]
    jumps = [96, 104, 3, 3, 190, 0]
    assert torch.equal(
        read(noise, jumps, 8, slice(2, 6), flip=True)[0], torch.cat([stream[p + 2 : p + 6] for p in jumps])
    )


@pytest.mark.parametrize("flip", [False, True])
def test_images_are_the_data_mirrored_half_the_time_if_asked(noise, flip):
    images, labels = read(noise, range(0, 400, 20), 20, flip=flip)
    originals = to_float(noise.fetch(labels)[0])
    mirrored = (images == originals.flip(3)).flatten(1).all(1)
    assert torch.equal(images[~mirrored], originals[~mirrored])
    assert 160 < mirrored.sum() < 240 if flip else not mirrored.any()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_batches_arrive_converted(noise, device, dtype):
    with closing(Batches(noise, 0, 8, slice(4, 8), True, device, dtype)) as batches:
        images, labels = map(batches.at(0).get, ("target", "label"))
    assert (images.shape, images.dtype, images.device.type) == ((4, 3, 6, 6), dtype, device)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert (labels.dtype, labels.device.type) == (torch.int64, device)
    if device != "meta":
        torch.testing.assert_close(images.cpu(), read(noise, [0], 8, slice(4, 8), flip=True, dtype=dtype)[0])


def test_the_next_batch_is_read_ahead(noise, monkeypatch):
    fetched, fetch = [], noise.samples
    monkeypatch.setattr(noise, "samples", lambda indices, seeds: fetched.append(indices.tolist()) or fetch(indices))
    read(noise, [0], 8)
    assert len(fetched) == 2 and fetched[1] == read(noise, [8], 8)[1].tolist()


def test_fewer_images_than_a_batch_repeat_with_one_warning(noise, capsys):
    assert read(noise, [0, 80], 80)[1].bincount().tolist() == [4] * 40
    assert capsys.readouterr().err.count("fewer than a batch") == 1


def test_float_tensors_pass_as_they_are():
    data = load_dataset("own_datasets:points", conditional=True, args={"count": 9})
    assert (data.is_images, data.item_shape, data.class_names) == (False, (2,), ["0", "1", "2"])
    points, _ = read(data, [0], 9, flip=True)
    assert sorted(points.tolist()) == sorted(point.tolist() for point, _ in data) and points.abs().max() > 1
    assert read(data, [0], 9, slice(0, 0))[0].shape == (0, 2)


def test_a_users_fingerprint_is_repeatable_and_follows_content():
    prints = [load_dataset("own_datasets:points", args={"shift": shift}).fingerprint for shift in (0, 0, 1)]
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("kind", ["pil", "hwc", "chw", "dict"])
def test_a_users_images_are_brought_to_size(kind):
    data = load_dataset("own_datasets:photos", 8, args={"kind": kind})
    image, label = data[0]
    assert data.is_images and image.shape == (3, 8, 8) and image[:, 0, 0].tolist() == [10, 20, 30]
    assert data.class_names[label] == "dog"


@pytest.mark.parametrize("workers", [0, 1])
def test_random_transforms_follow_the_position_and_spare_the_global_generators(workers, noise):
    before = global_rng_states()
    data = load_dataset("own_datasets:Jittered")
    stream = read(data, range(0, 24, 4), 4)[0]
    assert torch.equal(read(data, [12, 18], 6, workers=workers)[0], stream[12:])
    assert all(len(column.unique()) == 24 for column in stream.T[1:])
    read(noise, [0], 8, flip=True)
    assert global_rng_states() == before


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("Endless", "__len__ and __getitem__"),
        ("ragged", r"Item 1 .* has shape \(3,\)"),
        ("words", "yields str"),
        ("nothing", "empty data set"),
        ("beyond_classes", "from 0 to 1"),
        ("numbered", r"data\.args\.count"),
        ("pionts", "Did you mean 'points'"),
    ],
)
def test_unusable_data_sets_are_explained(factory, message):
    with pytest.raises(UserError, match=message):
        load_dataset(f"own_datasets:{factory}")
