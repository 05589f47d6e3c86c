"""Scientific images: samples of other types, further bands, and one scale for a whole set."""

import argparse
import pickle
import shlex
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from picture_files import write_files
from PIL import Image

from gan_ddp import UserError, load_dataset
from gan_ddp.cli import prepare
from gan_ddp.data import open_crops, open_data, open_pairs
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))
COLOURS = np.dstack([RAMP, RAMP.T, 1 - RAMP])


def save(folder, images, suffix="tif", **options):
    folder.mkdir(parents=True, exist_ok=True)
    if suffix == "npy":
        np.save(folder / "images.npy", np.stack(images))
        return folder / "images.npy"
    for index, image in enumerate(images):
        if suffix == "png":
            (folder / f"{index}.png").write_bytes(imagecodecs.png_encode(image))
        else:
            tifffile.imwrite(folder / f"{index}.tif", image, **options)
    return folder


def assert_shows(images, expected):
    """`expected` is in 0..1, with channels last."""
    for image, wanted in zip(images, expected, strict=True):
        assert np.abs(image.permute(1, 2, 0).numpy() - 255 * np.atleast_3d(wanted)).max() <= 1.5


def shown(source, **options):
    return [image for image, _ in load_dataset(source, 16, **options)]


@pytest.mark.parametrize(
    ("dtype", "black", "white", "suffixes"),
    [
        ("u2", 0, 1023, "tif png npy"),
        ("u2", 0, 4095, "tif png npy"),
        (">u2", 0, 16383, "tif npy"),
        ("u2", 0, 65535, "tif png npy"),
        ("u2", 7000, 7900, "tif png npy"),
        ("i2", -1000, 3000, "tif npy"),
        ("i1", -120, 120, "tif npy"),
        ("u4", 0, 3e9, "tif npy"),
        ("f2", -1, 1, "tif npy"),
        ("f4", 0, 1e-6, "tif npy"),
        ("f8", 1e9, 1e9 + 1, "tif npy"),
        ("f4", -300, 4000, "tif npy"),
    ],
)
def test_a_set_shares_one_scale_that_it_fills(tmp_path, capsys, dtype, black, white, suffixes):
    for suffix in suffixes.split():
        for picture in (RAMP, COLOURS):
            expected = [picture / 4, picture]
            options = {"photometric": "rgb"} if picture is COLOURS else {}
            stored = [(black + each * (white - black)).astype(dtype) for each in expected]
            assert_shows(shown(save(tmp_path / f"{suffix}{picture.ndim}", stored, suffix, **options)), expected)
            report = capsys.readouterr().err
            assert f"{black:.6g} is black and {white:.6g} is white" in report and "warning" not in report


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (COLOURS.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOURS),
        (COLOURS, {"photometric": "minisblack", "planarconfig": "contig"}, COLOURS),
        (COLOURS, {"photometric": "rgb", "compression": "lzw", "tile": (16, 16), "bigtiff": True}, COLOURS),
        (RAMP, {"photometric": "miniswhite"}, 1 - RAMP),
        (np.rot90(RAMP), {"extratags": [(274, "H", 1, 6, True)]}, RAMP),
        (np.dstack([COLOURS, RAMP]), {"photometric": "rgb"}, 1 - (1 - COLOURS) * RAMP[..., None]),
        (np.dstack([RAMP * RAMP.T, RAMP.T]), {"extrasamples": ["assocalpha"]}, RAMP * RAMP.T + 1 - RAMP.T),
        (np.dstack([1 - COLOURS, 0 * RAMP]), {"photometric": "separated"}, COLOURS),
    ],
    ids=["planar", "three bands", "tiled", "white is zero", "turned", "alpha", "premultiplied", "CMYK"],
)
def test_tiff_layouts(tmp_path, stored, options, expected):
    for dtype, white in {"u1": 255, "u2": 65535, "f4": 1}.items():
        samples = stored.astype(dtype) if white == 1 else (stored * white).round().astype(dtype)
        assert_shows(shown(save(tmp_path / dtype, [samples], **options)), [expected])


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_further_bands_are_kept_unless_colours_are_asked_for_and_further_pages_are_named(tmp_path, capsys, dtype):
    bands = (np.dstack([COLOURS, 0 * RAMP, RAMP]) * 255).astype(dtype)
    cases = {
        "4 bands": (bands[..., :4], {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        "5 bands": (bands.transpose(2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
        "bands": (bands, {}),
        "several pages": (np.stack([bands[..., :3], 0 * bands[..., :3]]), {"photometric": "rgb"}),
    }
    for remark, (stored, options) in cases.items():
        assert_shows(shown(save(tmp_path / remark, [stored], **options), channels=3), [COLOURS])
        assert f"{remark}, of which the first" in capsys.readouterr().err
        count = {"4 bands": 4, "several pages": 3}.get(remark, 5)
        assert_shows(shown(tmp_path / remark), [bands[..., :count] / 255])


@pytest.mark.parametrize(("dtype", "classes"), [("u1", 2), ("u2", 6), ("i4", 6), ("?", 2)])
def test_masks_are_visible(tmp_path, dtype, classes):
    mask = (RAMP * (classes - 1)).round()
    for suffix in ["tif", "npy", *(["png"] if dtype[0] == "u" else [])]:
        source = save(
            tmp_path / suffix, [(0 * mask).astype(dtype), mask.astype(dtype)], suffix, photometric="minisblack"
        )
        assert_shows(shown(source), [0 * mask, mask / (classes - 1)])


def test_bytes_keep_their_values_and_a_dark_set_is_named(tmp_path, capsys):
    classes, binary, photo = (np.uint8(RAMP * top + 0.5) for top in (15, 1, 255))
    assert_shows(shown(save(tmp_path / "dark", [classes], "png")), [classes / 255])
    assert "nearly black" in capsys.readouterr().err
    assert_shows(shown(tmp_path / "dark", value_range=[0, 15]), [RAMP])
    capsys.readouterr()
    assert_shows(shown(save(tmp_path / "photos", [binary, photo], "png")), [binary / 255, RAMP])
    assert not capsys.readouterr().err
    assert_shows(shown(tmp_path / "photos", value_range=[0, 4095]), [binary / 255, RAMP])
    assert "data.value_range is not used" in capsys.readouterr().err


def test_hot_pixels_and_missing_data_do_not_set_the_scale(tmp_path):
    for dtype, value, shade, tags in [
        ("u2", 65535, 1, []),
        ("f4", np.nan, 0, []),
        ("f4", -3.4e38, 0, []),
        ("i2", -9999, 0, [(42113, "s", 0, "-9999", True)]),
    ]:
        stored, expected = (RAMP * 4095).astype(dtype), RAMP.copy()
        spoilt = np.s_[0, 3] if shade else np.s_[:5]
        stored[spoilt], expected[spoilt] = value, shade
        assert_shows(shown(save(tmp_path / str(value), [stored], extratags=tags)), [expected])


def test_each_type_of_sample_has_its_own_scale_and_disagreement_is_named(tmp_path, capsys):
    images = [np.uint8(RAMP * 255), np.uint16(RAMP * 4095), np.float32(RAMP * 255), np.float64(RAMP)]
    assert_shows(shown(save(tmp_path, images)), [RAMP, RAMP, RAMP, RAMP / 255])
    assert (
        "1 of 2 image(s) come out nearly black on the scale from 0 to 255, such as '3.tif'" in capsys.readouterr().err
    )


def test_samples_that_are_no_brightnesses_and_short_files_are_named(tmp_path, capsys):
    save(tmp_path, [np.float32(RAMP)] * 3 + [np.complex64(RAMP)])
    write_files(tmp_path, {"cut.tif": (tmp_path / "0.tif").read_bytes()[:-99]})
    assert len(shown(tmp_path)) == 3
    report = capsys.readouterr().err
    assert "3.tif: its 64-bit samples of the kind complex" in report and "cut.tif" in report


def test_the_scale_can_be_set_and_follows_the_images_everywhere(tmp_path, capsys):
    folder = save(tmp_path / "set", [np.uint16(RAMP * 1000), np.uint16(RAMP * 4095)])
    found, chosen = load_dataset(folder, 16), load_dataset(folder, 16, value_range=[0, 1000])
    assert_shows([chosen[0][0], chosen[1][0]], [RAMP, np.minimum(RAMP * 4.095, 1)])
    assert "are clipped" in capsys.readouterr().err
    assert found.fingerprint != chosen.fingerprint
    assert torch.equal(found.target.read(folder / "0.tif"), found.targets([0])[0])
    uncached = pickle.loads(pickle.dumps(load_dataset(folder, 16, cache=False)))
    packed = load_dataset(shutil.make_archive(str(folder), "gztar", folder), 16)
    for other in (uncached, packed):
        assert other.fingerprint == found.fingerprint and torch.equal(other.fetch([0, 1])[0], found.fetch([0, 1])[0])
    with pytest.raises(UserError, match="black must be below white"):
        load_dataset(folder, value_range=[5, 5])

    prepare.add_arguments(parser := argparse.ArgumentParser())
    prepare.run(parser.parse_args([str(folder), "--resolution", "16", "--value-range", "0", "1000"]))
    report = capsys.readouterr().out
    assert "1000 is white" in report and "data.value_range=[0,1000]" in shlex.split(report.splitlines()[-1])


@pytest.mark.parametrize("cache", [True, False])
def test_each_side_of_pairs_has_a_scale_that_its_val_folder_shares(tmp_path, cache):
    mask = np.uint8(RAMP > 0.5)
    for split, share in {"train": 1, "val": 0.2}.items():
        save(tmp_path / split / "masks", [mask], "png")
        save(tmp_path / split / "scans", [np.uint16(RAMP * 4095 * share)])
    options = {"inputs": tmp_path / "train/masks", "cache": cache}
    data = load_dataset(tmp_path / "train/scans", 16, **options)
    assert_shows([*data[0], *data.held_out[0]], [mask, RAMP, mask, RAMP / 5])
    assert (data.fields["input"].value_ranges, data.target.value_ranges) == ({"uint8": (0, 1)}, {"uint16": (0, 4095)})
    other = load_dataset(tmp_path / "train/scans", 16, input_value_range=[0, 5], **options)
    assert_shows(other[0], [mask / 5, RAMP])
    assert other.fingerprint != data.fingerprint


def test_an_upscalers_inputs_take_the_scale_of_its_targets(tmp_path):
    keys = {"source": save(tmp_path / "HR", [np.float32(RAMP * 300 - 40)]), "resolution": 16}
    config = data_config(**keys, inputs=save(tmp_path / "LR", [np.float32(RAMP * 300 - 40)[::2, :8]]))
    given, target = open_crops(config, Group(), None, 2)[0]
    assert torch.equal(given[0], target[0, ::2, :8])


def test_an_own_data_set_has_one_scale_too():
    images = [Image.fromarray(np.uint16(RAMP * top)) for top in (1023, 4095)]
    data = open_data(data_config(resolution=16), Group(), images)
    assert_shows(data.fetch([0, 1])[0], [RAMP / 4, RAMP])
    pairs = open_pairs(data_config(resolution=16, held_out=0.0, input_value_range=[0, 2046]), Group(), [images] * 2)
    assert_shows(pairs[0], [RAMP / 2, RAMP])
    floats = open_data(data_config(value_range=[0, 1]), Group(), [torch.tensor([0, 0.25, 1])])
    assert floats[0][0].tolist() == [-1, -0.5, 1] and floats.target.value_ranges == {"float": (0, 1)}


def test_a_packed_12_bit_file_keeps_its_scale_beside_16_bit_ones(tmp_path):
    save(tmp_path, [np.uint16(RAMP * 4095)], bitspersample=12, photometric="minisblack")
    Image.fromarray(np.uint16(RAMP * 65535)).save(tmp_path / "1.png")
    assert_shows(shown(tmp_path), [RAMP, RAMP])


def test_deep_colours_keep_their_precision_in_every_format(tmp_path):
    samples = np.uint16(COLOURS * 65000) + 3
    files = {"a.ppm": b"P6 16 16 65535\n" + samples.astype(">u2").tobytes(), "b.png": imagecodecs.png_encode(samples)}
    files["c.jp2"] = imagecodecs.jpeg2k_encode(samples, reversible=True)
    for image in shown(write_files(tmp_path, files)):
        assert np.array_equal((image.permute(1, 2, 0) * 257).round(), samples)
