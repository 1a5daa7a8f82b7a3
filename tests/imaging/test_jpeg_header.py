"""Pillow is the reference."""

import io
import random

import pytest
from PIL import ExifTags, Image

from codebrim_tools.imaging.image_io import open_image
from codebrim_tools.imaging.jpeg_header import read_jpeg_header


def encode_jpeg(orientation, byte_order="<", **options):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({ExifTags.Base.Make: "A maker", ExifTags.Base.Orientation: orientation})
    Image.new("RGB", (30, 20)).save(buffer := io.BytesIO(), "JPEG", exif=exif, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("byte_order", "progressive"), [("<", False), (">", True)])
def test_size_and_orientation(orientation, byte_order, progressive):
    data = encode_jpeg(orientation, byte_order, progressive=progressive)
    assert read_jpeg_header(io.BytesIO(data)) == ((30, 20), orientation)


def test_damaged_exif_gives_pillows_header_or_none():
    rng, original, header_count = random.Random(0), encode_jpeg(6), 0
    start = original.index(b"Exif")
    for _ in range(1000):
        data = bytearray(original)
        data[rng.randrange(start, start + 52)] = rng.choice([0, 1, 2, 3, 4, rng.randrange(256)])
        if header := read_jpeg_header(io.BytesIO(data)):
            header_count += 1
            with open_image("a.jpg", bytes(data)) as (_, expected):
                assert header == expected
    assert header_count > 100
