import io
import struct

import numpy as np
import pillow_heif
import pytest
import torch
from picture_files import encoded, png, read_image, write_files
from PIL import Image, ImageCms

from gan_ddp import UserError, load_dataset
from gan_ddp.data import to_float, to_uint8
from gan_ddp.data.images import decoding

pillow_heif.register_heif_opener()
ORANGE = (240, 130, 20)


@pytest.fixture
def read(tmp_path):
    def read(content, resolution=8, channels=3, fit="crop", **options):
        path = tmp_path / "image"
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path, **{"format": "PNG", **options})
        return read_image(path, resolution, channels, fit).permute(1, 2, 0).numpy().astype(int)

    return read


def test_every_format_is_found_and_read_whatever_its_name(tmp_path):
    formats = {"a.JPG": "JPEG", "b.jpeg": "JPEG", "猫 1.Png": "PNG", "d.webp": "WEBP", "e.BMP": "BMP", "f.tif": "TIFF"}
    formats |= {"ж.gif": "GIF", "h.avif": "AVIF", "i.HEIC": "HEIF", "misnamed.jpg": "PNG", "k.ppm": "PPM"}
    write_files(tmp_path, {name: encoded(ORANGE, (70, 64), kind) for name, kind in formats.items()})
    data = load_dataset(tmp_path, 8)
    images, _ = data.fetch(range(len(data)))
    assert images.shape == (len(formats), 3, 8, 8)
    assert (images.int() - torch.tensor(ORANGE).view(3, 1, 1)).abs().max() <= 4


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", (255, 255, 255)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("P", ORANGE, "PNG", ORANGE),
        ("RGBA", (255, 0, 0, 51), "PNG", (255, 204, 204)),
        ("RGBA", (9, 9, 9, 0), "WEBP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("CMYK", (255, 0, 0, 0), "TIFF", (0, 255, 255)),
        ("LAB", (128, 128, 128), "TIFF", (119, 119, 119)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("I", 257 * 40, "TIFF", (40, 40, 40)),
    ],
)
def test_colour_modes(read, mode, colour, format, expected, channels):
    pixels = read(encoded(colour, format=format, mode=mode), channels=channels)
    assert pixels.shape == (8, 8, channels)
    assert np.abs(pixels - (expected if channels == 3 else np.dot(expected, (0.299, 0.587, 0.114)))).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_stays_a_ramp(read, format):
    ramp = np.arange(256).reshape(16, 16)
    pixels = read(Image.fromarray((ramp * 257).astype(np.uint16)), 16, 1, format=format)
    assert (pixels[..., 0] == ramp).all()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (4, 0, bytes([0x32]), struct.pack(">H", 3), 34),
        (16, 0, struct.pack(">2H", 0x2220, 0x2221), struct.pack(">H", 0x2220), 34),
        (16, 2, struct.pack(">6H", *[0x2220] * 5, 0x2221), struct.pack(">3H", *[0x2220] * 3), 34),
    ],
)
def test_only_the_exact_transparent_colour_turns_white(read, depth, colour_type, row, key, other):
    assert read(png(2, 2, depth, colour_type, [row, row], key), 2, 1)[0, :, 0].tolist() == [255, other]


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert np.abs(read(encoded(ORANGE, icc_profile=swapped)) - ORANGE[::-1]).max() <= 2
    assert (read(encoded(ORANGE, icc_profile=b"nonsense")) == ORANGE).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_exif_orientation_6_comes_out_upright(read, format):
    upright = np.zeros((96, 64), np.uint8)
    upright[:48] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.fromarray(upright).convert("RGB").transpose(Image.Transpose.ROTATE_90)
    pixels = read(stored, format=format, exif=exif.tobytes())
    assert pixels[:3].min() > 240 and pixels[5:].max() < 15


def test_the_crop_is_central_and_padding_keeps_everything(read):
    bands = Image.fromarray(np.repeat([[0, 100, 200]], 30, axis=1).repeat(30, axis=0).astype(np.uint8))
    assert (read(bands, 9, 1) == 100).all()
    padded = read(bands, 9, 1, "pad")[..., 0]
    assert (padded[:3] == 255).all() and (padded[6:] == 255).all()
    assert padded[4, [0, 4, 8]].tolist() == [0, 100, 200]


@pytest.mark.parametrize("fit", ["crop", "pad"])
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (7, 8)])
def test_any_aspect_ratio(read, size, fit):
    pixels = read(encoded(50, size), fit=fit)
    assert pixels.shape == (8, 8, 3) and pixels.min() == 50


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_resizing_is_antialiased(read, format):
    stripes = np.tile(np.array([255, 0, 0, 0], np.uint8), (256, 64))
    assert np.abs(read(Image.fromarray(stripes), format=format) - 64).max() <= 4


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_judged_from_the_header(read):
    for side in (25_000, 60_000):
        with pytest.raises(UserError, match="500,000,000 pixels"):
            read(png(side, side, 8, 0, [b""]))


def test_a_200_megapixel_photo_is_within_the_limit(read):
    buffer = io.BytesIO()
    Image.new("L", (16_320, 12_240), 77).save(buffer, "JPEG")
    assert np.abs(read(buffer.getvalue()) - 77).max() <= 1


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.png": 1, "b.heic": encoded(ORANGE, (64, 64), "HEIF")})
    monkeypatch.setattr(decoding, "_readable_formats", lambda: ("PNG",))
    monkeypatch.setattr("lightning_utilities.core.imports.RequirementCache", lambda module: False)
    with pytest.raises(UserError, match="'heic' extra"):
        load_dataset(tmp_path)


def test_read_image_names_a_missing_or_foreign_file(tmp_path, read):
    with pytest.raises(UserError, match=r"absent\.png"):
        read_image(tmp_path / "absent.png", 8, 3)
    with pytest.raises(UserError, match="not an image"):
        read(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")


def test_bytes_and_floats_round_trip():
    levels = torch.arange(256, dtype=torch.uint8)
    assert to_float(levels)[[0, -1]].tolist() == [-1, 1]
    assert torch.equal(to_uint8(to_float(levels)), levels)
    assert to_uint8(torch.tensor([-3.0, 3.0])).tolist() == [0, 255]
