"""Images that are not square. A picture's red and green say where a pixel is, its blue which it is."""

import shlex

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from picture_files import sides_of
from test_data_pairs import everything, folder, opened, picture

from gan_ddp import UserError, load_config, load_dataset
from gan_ddp.cli.main import main
from gan_ddp.data import open_crops, open_data, open_pairs, open_unpaired
from gan_ddp.data.images.decoding import ImageFormat, decode

some_side = st.integers(1, 40)


def pixels(item):
    return item.permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("typed", "meant"), [("[48,80]", (48, 80)), ("[48, 80]", (48, 80)), ("48,80", (48, 80)), ("[64,64]", 64)]
)
def test_a_size_is_a_pair_unless_it_is_square(typed, meant):
    assert load_config(None, [f"data.resolution={typed}"]).data.resolution == meant


@pytest.mark.parametrize("typed", ["1920x1080", "[48,80,3]", "[]", "[48,0]", "[48.5,80]", "true", "100000", "{a: 1}"])
def test_another_size_is_refused_with_the_right_form(typed):
    with pytest.raises(UserError, match=r"'data\.resolution' is .*\[height,width\], from 1 to 8192"):
        load_config(None, [f"data.resolution={typed}"])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(some_side, some_side, some_side, st.booleans())
def test_cropping_keeps_the_centre_and_padding_keeps_all(height, width, spare, is_tall):
    larger = picture(0, height + 2 * spare * is_tall, width + 2 * spare * (not is_tall))
    centre = larger[spare:-spare] if is_tall else larger[:, spare:-spare]
    assert np.array_equal(decode(larger, ImageFormat((height, width), 3, "crop")), centre)
    expected = np.full_like(larger, 255)
    (expected[spare:-spare] if is_tall else expected[:, spare:-spare])[:] = centre
    assert np.array_equal(decode(centre, ImageFormat(larger.shape[:2], 3, "pad")), expected)


def test_each_shape_has_its_own_cache_entry_and_fingerprint(tmp_path):
    source = folder(tmp_path, range(3), (12, 20))
    wide, tall, square = (load_dataset(source, size) for size in ([12, 20], [20, 12], [12, 12]))
    assert (wide.item_shape, tall.item_shape) == ((3, 12, 20), (3, 20, 12))
    assert np.array_equal(pixels(wide[1][0]), picture(1, 12, 20))
    assert len({wide.fingerprint, tall.fingerprint, square.fingerprint}) == 3
    assert load_dataset(source, 12).store.folder == square.store.folder
    uncached = load_dataset(source, (20, 12), cache=False)
    assert uncached.fingerprint == tall.fingerprint
    assert torch.equal(uncached[2][0], tall[2][0])


def test_prepared_rectangles_open_as_they_are_by_the_printed_command(tmp_path, capsys):
    source, out = folder(tmp_path / "photos", range(3), (12, 20)), tmp_path / "out"
    assert main(["prepare", str(source), "--resolution", "12,20", "--out", str(out)]) == 0
    report = capsys.readouterr().out
    assert "3 images of 12x20" in report
    config = load_config(None, shlex.split(report.partition("gan-ddp train")[2])).data
    assert load_dataset(config.source, config.resolution).store.folder == out
    assert np.array_equal(pixels(load_dataset(out, 12)[0][0]), picture(0, 12, 20)[:, 4:16])
    assert main(["prepare", str(source), "--resolution", "20x12"]) == 2
    assert "[height,width]" in capsys.readouterr().err


@pytest.mark.parametrize("opener", [open_pairs, open_unpaired])
def test_jitter_crops_a_rectangle_anywhere_in_a_larger_one(tmp_path, opener):
    source, keys = folder(tmp_path, range(2), (6, 12)), {"resolution": [4, 8], "jitter": 1.5, "held_out": 0.0}
    data, again = (opened(opener, source, inputs=source, **keys) for _ in range(2))
    assert data.fingerprint == again.fingerprint
    items, inputs = sides_of(data.samples([0] * 200, range(200)))
    assert items.shape == inputs.shape == (200, 3, 4, 8)
    assert {tuple(item[:2, 0, 0].tolist()) for item in items} == {(y, x) for y in range(3) for x in range(5)}
    assert torch.equal(items, inputs) == (opener is open_pairs)


def test_a_rectangular_patch_takes_half_turns_only(tmp_path):
    task = {"scale": 2, "turns": True}
    data = opened(open_crops, folder(tmp_path, [0], (4, 8)), task=task, resolution=[4, 8])
    items, inputs = sides_of(data.samples([0] * 20, range(20)))
    assert inputs.shape == (20, 3, 2, 4)
    assert {pixels(item).tobytes() for item in items} == {np.rot90(picture(0, 4, 8), k).tobytes() for k in (0, 2)}


def test_an_image_is_too_small_if_either_side_is(tmp_path):
    source = folder(tmp_path, range(2), (40, 12))
    with pytest.raises(UserError, match=r"crops of \[8,16\].* to \[6,12\] or less"):
        opened(open_crops, source, task={"scale": 2}, resolution=[8, 16])
    with pytest.raises(UserError, match=r"such as \[8,12\]"):
        opened(open_crops, source, task={"scale": 4}, resolution=[8, 10])
    assert everything(opened(open_crops, source, resolution=[8, 16]))["target"].shape[1:] == (3, 8, 16)


def test_own_pairs_keep_their_relative_size():
    pairs = [(picture(0, 6, 10), picture(0, 12, 20))]
    data = opened(open_data, dataset=pairs, task={"pairs": True}, resolution=[12, 20])
    assert (data.item_shape, data.input_shape) == ((3, 12, 20), (3, 6, 10))
