"""Pixels that are damaged, or sources that change, are never trained on."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from picture_files import greys, write_files

from gan_ddp import UserError, load_dataset
from gan_ddp.data.loading import data_config
from gan_ddp.data.preparing import prepare
from gan_ddp.data.store import pixel_file

GREYS = list(range(10, 130, 10))
RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "prepared"


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_DDP_CACHE", str(tmp_path / "cache"))
    return write_files(tmp_path / "photos", {f"{grey:03}.png": grey for grey in GREYS})


def zero(path, start=0, stop=None, quietly=False):
    """`quietly` is as a failing disk does it: the file's date stays."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes((stop or status.st_size) - start))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if quietly else 10**9)))


def cached(photos, name="pixels.u8"):
    return next((photos.parent / "cache").rglob(name))


def open_as(kind, source, **keys):
    pairs = {"side_by_side": "input_left", "held_out": 0.0} if kind == "pairs" else {}
    return load_dataset(source, 8, **keys, **pairs)


@pytest.mark.parametrize("kind", ["images", "pairs"])
@pytest.mark.slow
def test_damage_anywhere_in_the_cache_never_changes_what_is_read(photos, kind):
    chance, whole = random.Random(0), open_as(kind, photos).fetch(range(12))
    for _ in range(40):
        path = chance.choice(sorted(each for each in photos.parent.glob("cache/*/*/*/*") if each.is_file()))
        start = chance.randrange(size := path.stat().st_size)
        zero(path, start, chance.choice([size, min(start + 8, size)]), quietly=chance.random() < 0.5)
        torch.testing.assert_close(open_as(kind, photos).fetch(range(12)), whole)


@pytest.mark.parametrize("kind", ["images", "pairs"])
@pytest.mark.parametrize("damage", [zero, lambda path: os.truncate(path, 10)])
def test_a_cache_that_is_damaged_while_open_is_named_and_then_rebuilt(photos, kind, damage):
    data = open_as(kind, photos)
    whole = data.fetch(range(12))
    damage(cached(photos))
    with pytest.raises(UserError, match=r"cache '.*pixels\.u8': the pixels are"):
        data.fetch(range(12))
    torch.testing.assert_close(open_as(kind, photos).fetch(range(12)), whole)


@pytest.mark.parametrize("quietly", [False, True])
def test_a_large_cache_is_only_sampled_at_opening_unless_it_was_written_to(photos, monkeypatch, quietly):
    monkeypatch.setattr(pixel_file, "_BYTES_CHECKED_AT_OPENING", 1)
    monkeypatch.setattr(pixel_file, "_BYTES_A_SEEK", 1)
    load_dataset(photos, 8)
    zero(cached(photos), 1000, 1001, quietly)
    if quietly:
        data = load_dataset(photos, 8)
        with pytest.raises(UserError, match="damaged, from byte 960"):
            greys(data)
    assert greys(load_dataset(photos, 8)) == GREYS


@pytest.mark.parametrize("name", ["pixels.u8", "index.npy", "checks.npz"])
def test_damaged_prepared_data_is_named_and_left_alone(photos, tmp_path, name):
    prepare(data_config(source=photos, resolution=8), tmp_path / "ready")
    zero(tmp_path / "ready" / name, 128)
    with pytest.raises(UserError, match=r"prepared data in '.*ready'"):
        load_dataset(tmp_path / "ready", 8)
    assert len(list(tmp_path.glob("ready/*"))) == 4


def test_released_prepared_data_has_no_checksums_but_its_zeros_are_seen(tmp_path, capsys):
    ready = shutil.copytree(RELEASED, tmp_path / "ready")
    data = load_dataset(ready, 16)
    assert not capsys.readouterr().err
    zero(ready / "pixels.u8", 6 * 256)
    with pytest.raises(UserError, match="damaged"):
        data[6]
    load_dataset(ready, 16)
    assert "6 of 12 images are all black" in capsys.readouterr().err
    zero(ready / "pixels.u8")
    with pytest.raises(UserError, match="only zeros"):
        load_dataset(ready, 16)


@pytest.mark.parametrize("kind", ["images", "pairs"])
def test_an_uncached_image_that_is_replaced_is_named(photos, kind):
    data = open_as(kind, photos, cache=False)
    write_files(photos, {"030.png": 31})
    with pytest.raises(UserError, match=r"030\.png' changed during the run"):
        data.fetch(range(12))


def test_an_uncached_array_that_is_cut_short_is_named(photos):
    np.save(path := photos / "stack.npy", np.ones((40, 32, 32), np.uint8))
    data = load_dataset(path, 8, cache=False)
    os.truncate(path, 200)
    with pytest.raises(UserError, match=r"stack\.npy"):
        data[39]
