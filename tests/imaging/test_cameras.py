"""What cameras write: file types, video timestamps, bit depths and metadata."""

import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import read_csv_rows, write_image, write_text
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import IFDRational
from predictor_double import install_predictor_double

from codebrim_tools import api
from codebrim_tools.imaging.exif import read_metadata
from codebrim_tools.imaging.image_io import read_image
from codebrim_tools.imaging.video import list_frame_times, read_frame
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.system.errors import UnreadableImageError


@pytest.fixture
def detect_inputs(tmp_path, monkeypatch, run_cli):
    """Run `detect` on tmp_path/in, which holds a.jpg. Returns the status and the rows of photos.csv by name."""
    install_predictor_double(monkeypatch)
    write_image(tmp_path / "in/a.jpg", pixels=np.full((100, 200, 3), 150, np.uint8))

    def run_detect(*flags, output_directory=tmp_path / "out"):
        status = run_cli("detect", "double", tmp_path / "in", "--out", output_directory, *flags)[0]
        return status, {row["image"]: row for row in read_csv_rows(output_directory, "photos.csv")}

    return run_detect


def write_video(path, codec, frame_rate, timestamps):
    """A frame's gray level is 40 + 18 x its timestamp."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), frame_rate, (176, 144))
    for timestamp in timestamps:
        writer.write(np.full((144, 176, 3), round(40 + 18 * timestamp), np.uint8))
    writer.release()
    return path


def write_variable_rate_video(path, runs):
    """`runs` are (frame count, frame duration), ten seconds in all. They replace the MP4's `stts` box."""
    durations = np.repeat([duration for _, duration in runs], [count for count, _ in runs])
    data = bytearray(write_video(path, "mp4v", 10, np.cumsum(durations) - durations).read_bytes())
    (timescale,) = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 16)
    entries = b"".join(struct.pack(">II", count, round(duration * timescale)) for count, duration in runs)
    start = data.rindex(b"stts") - 4
    data[start : start + 24] = struct.pack(">I4sII", 16 + len(entries), b"stts", 0, len(runs)) + entries
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl"):
        offset = data.rindex(name) - 4
        struct.pack_into(">I", data, offset, struct.unpack_from(">I", data, offset)[0] + len(entries) - 8)
    path.write_bytes(data)
    return path


def read_encoded_times(path, times):
    return [(read_frame(FileRef.from_path(path), time).mean() - 40) / 18 for time in times]


def format_xmp(properties):
    return f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF><rdf:Description {properties}</rdf:RDF></x:xmpmeta>'.encode()


def test_a_hif_file_is_inspected(tmp_path, detect_inputs):
    (tmp_path / "in/b.HIF").write_bytes((Path(__file__).parents[1] / "fixtures/heic/upright.heic").read_bytes())
    status, rows = detect_inputs()
    assert (status, {name: row["inspected"] for name, row in rows.items()}) == (0, {"a.jpg": "yes", "b.HIF": "yes"})


@pytest.mark.parametrize("suffix", ["jpe", "jp2", "ppm"])
def test_rare_image_suffixes_are_inspected(tmp_path, detect_inputs, suffix):
    Image.new("RGB", (64, 48), "gray").save(tmp_path / f"in/b.{suffix}")
    assert detect_inputs()[1][f"b.{suffix}"]["width"] == "64"


def test_raw_and_unknown_files_are_listed_as_not_inspected(tmp_path, detect_inputs):
    names = ["b.NRW", "c.PEF", "d.IIQ", "e.x3f", "f.3FR", "g.srw", "h.jxl", "i.zip", "no suffix"]
    for name in names:
        (tmp_path / "in" / name).write_bytes(b"II*\0" + np.random.default_rng(0).bytes(4096))
    status, rows = detect_inputs()
    assert status == 1
    assert {name: row["inspected"] for name, row in rows.items()} == {"a.jpg": "yes", **dict.fromkeys(names, "no")}
    assert "raw" in rows["d.IIQ"]["faults"]


def test_sidecars_and_thumbnails_are_ignored(tmp_path, detect_inputs):
    video = write_video(tmp_path / "in/DJI_0001.MP4", "mp4v", 10, [0] * 5).read_bytes()
    for name in ("DJI_0001.LRF", "GX010001.MP4", "GL010001.LRV", "DJI_0002.LRF", "GX010001.THM", "plan.pdf"):
        (tmp_path / "in" / name).write_bytes(video)
    for name in ("DJI_0001.SRT", "README", "a.jgw", "a.xmp"):
        write_text(tmp_path / "in" / name, "1\n00:00:00,000\n")
    for size in ("XL", "M"):
        write_image(tmp_path / f"in/@eaDir/a.jpg/SYNOPHOTO_THUMB_{size}.jpg")
    status, rows = detect_inputs()
    expected = {"a.jpg", "DJI_0001.MP4", "GX010001.MP4", "DJI_0002.LRF"}  # the last is the only copy of its video
    assert (status, {name.partition("@")[0] for name in rows}) == (0, expected)


def test_a_survey_inside_the_input_is_not_an_input(tmp_path, detect_inputs):
    pixels = np.full((100, 200, 3), 150, np.uint8)
    pixels[50:52, 20:180] = 30
    write_image(tmp_path / "in/a.jpg", pixels=pixels)
    for _ in range(2):
        status, rows = detect_inputs("--save-masks", output_directory=tmp_path / "in/out")
        assert (status, list(rows)) == (0, ["a.jpg"])
    assert (tmp_path / "in/out/masks/Crack/a.jpg.png").exists()


def test_mpeg_containers_are_inspected(tmp_path, detect_inputs):
    names, timestamps = ["b.m2ts", "c.ts", "d.mpeg"], np.arange(75) / 25
    paths = [write_video(tmp_path / "in" / name, "mpg2", 25, timestamps) for name in names]
    status, rows = detect_inputs()
    assert (status, set(rows)) == (0, {"a.jpg", *(f"{name}@000{time}.000s" for name in names for time in (0, 2))})
    for path in paths:
        times = list_frame_times(FileRef.from_path(path), 0.2)
        assert read_encoded_times(path, times) == pytest.approx(np.arange(15) / 5, abs=0.2)


@pytest.mark.parametrize("runs", [[(80, 0.025), (20, 0.4)], [(20, 0.4), (80, 0.025)]])
def test_frames_are_sampled_by_presentation_timestamp(tmp_path, detect_inputs, runs):
    path = write_variable_rate_video(tmp_path / "in/v.mp4", runs)
    status, rows = detect_inputs("--every", 2)
    assert (status, set(rows)) == (0, {"a.jpg", *(f"v.mp4@000{time}.000s" for time in range(0, 10, 2))})
    assert read_encoded_times(path, range(0, 10, 2)) == pytest.approx([0, 2, 4, 6, 8], abs=0.2)


def test_a_truncated_video_is_reported(tmp_path):
    path = write_video(tmp_path / "v.avi", "MJPG", 10, np.arange(100) / 10)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *times, missing_time = list_frame_times(FileRef.from_path(path), 2)
    assert read_encoded_times(path, times) == pytest.approx([0, 2, 4], abs=0.2)
    with pytest.raises(UnreadableImageError, match="cut off"):
        read_frame(FileRef.from_path(path), missing_time)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["gray.tif", "gray.png", "color.tif", "color.png"])
def test_samples_are_scaled_by_the_bit_depth_in_use(tmp_path, name, bit_depth):
    gains = np.array([1, 0.5, 0.25] if "color" in name else [1, 1, 1])
    gradient = np.tile(np.linspace(0, 1, 200)[:, None] * gains, (100, 1, 1))
    samples = np.rint(gradient * (2**bit_depth - 1)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / name), samples[..., ::-1] if "color" in name else samples[..., 0])
    assert np.abs(read_image(FileRef.from_path(tmp_path / name)).pixels - 255 * gradient).max() <= 1


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_12_bit_color_tiff_is_oriented_once(tmp_path, orientation):
    import tifffile

    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    samples = np.rint(pixels / 255 * 4095).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", samples, extratags=[(0x0112, "H", 1, orientation)])
    expected = ImageOps.exif_transpose(
        Image.open(write_image(tmp_path / "a.png", pixels=pixels, orientation=orientation))
    )
    assert np.array_equal(read_image(FileRef.from_path(tmp_path / "a.tif")).pixels, expected)


def test_a_12_bit_dataset_image_is_converted_to_the_full_range(tmp_path):
    write_text(tmp_path / "in/classes.txt", "Crack")
    write_text(tmp_path / "in/a.txt", "0 0.25 0.25 0.3 0.3")
    cv2.imwrite(str(tmp_path / "in/a.tif"), np.tile(np.linspace(0, 4095, 200).astype(np.uint16), (100, 1)))
    api.convert(tmp_path / "in", tmp_path / "out")
    row = np.asarray(Image.open(tmp_path / "out/train/a.jpg"))[50, :, 0]
    assert row == pytest.approx(np.linspace(0, 255, 200), abs=3)


def build_gps_exif(gps):
    exif = Image.Exif()
    exif[0x8825] = gps
    return exif


def test_positions_from_xmp_and_decimal_minutes_reach_the_table(tmp_path, detect_inputs):
    xmp = format_xmp('drone-dji:GpsLatitude="-12.3456789" drone-dji:GpsLongitude="-23.4567891"/>')
    write_image(tmp_path / "in/dji.jpg", exif=build_gps_exif({0: b"\0\0\0\0"}), xmp=xmp)
    unused = IFDRational(0, 0)
    gps = {1: "S", 2: (12, IFDRational(81, 4), unused), 3: "W", 4: (23, IFDRational(111, 4), unused)}
    write_image(tmp_path / "in/minutes.jpg", exif=build_gps_exif(gps))
    assert {name: (row["latitude"], row["longitude"]) for name, row in detect_inputs()[1].items()} == {
        "a.jpg": ("", ""),
        "dji.jpg": ("-12.3456789", "-23.4567891"),
        "minutes.jpg": ("-12.3375", "-23.4625"),
    }


@pytest.mark.parametrize(
    ("gps", "properties", "expected"),
    [
        ({}, 'drone-dji:GpsLatitude="+1.5" drone-dji:GpsLongtitude="+2.5"/>', (1.5, 2.5)),
        ({}, 'drone-dji:Latitude="1.5" drone-dji:Longitude="-2.5"/>', (1.5, -2.5)),
        (
            {},
            "><exif:GPSLatitude>1,30.0S</exif:GPSLatitude><exif:GPSLongitude>2,30,36E</exif:GPSLongitude>",
            (-1.5, 2.51),
        ),
        ({}, 'drone-dji:GpsLatitude="0" drone-dji:GpsLongitude="0"/>', None),
        ({}, 'drone-dji:GpsLatitude="nan" drone-dji:GpsLongitude=""/>', None),
        ({1: "s", 2: (1.5,), 3: "East", 4: (2, 30)}, "/>", (-1.5, 2.5)),
        ({1: "N", 2: (IFDRational(0, 0),) * 3, 3: "E", 4: (2, 30, 0)}, "/>", None),
        ({1: "N", 2: (3, 0, 0), 3: "E", 4: (4, 0, 0)}, 'dji:GpsLatitude="1" dji:GpsLongitude="2"/>', (3, 4)),
    ],
)
def test_position_spellings(tmp_path, gps, properties, expected):
    path = write_image(tmp_path / "a.jpg", exif=build_gps_exif(gps), xmp=format_xmp(properties))
    assert read_metadata(path.read_bytes()).position == expected


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif"])
def test_enhance_keeps_metadata(tmp_path, suffix):
    exif = build_gps_exif({1: "N", 2: (1, 2, 3), 3: "E", 4: (4, 5, 6), 6: 123.5})
    properties = 'drone-dji:RelativeAltitude="+15.20" drone-dji:GimbalPitchDegree="-30.00" tiff:Orientation="{}"/>'
    exif.update({0x010F: "DJI", 0x0112: 6, 0x8769: {0x920A: 8.8}, 700: format_xmp(properties.format(6))})
    pixels = np.random.default_rng(0).integers(10, 41, (100, 200, 3), np.uint8)
    write_image(tmp_path / f"a.{suffix}", pixels=pixels, exif=exif.tobytes(), xmp=exif[700])
    result = api.enhance(tmp_path / f"a.{suffix}", tmp_path / "out").photos[f"a.{suffix}"]
    copy = Image.open(tmp_path / "out" / result.file)
    tags = copy.getexif()
    assert result.corrections and (copy.size, tags.get(0x0112, 1)) == ((100, 200), 1)
    assert (tags[0x010F], tags.get_ifd(0x8825)[6], float(tags.get_ifd(0x8769)[0x920A])) == ("DJI", 123.5, 8.8)
    assert copy.info["xmp"] == format_xmp(properties.format(1))


def test_enhance_keeps_georeferencing(tmp_path):
    tags = {
        33550: (0.001, 0.001, 0.0),
        33922: (0.0, 0.0, 0.0, 500000.0, 5e6, 0.0),
        34735: (1, 1, 0, 1, 3072, 0, 1, 32632),
    }
    write_image(
        tmp_path / "a.tif", pixels=np.random.default_rng(0).integers(10, 41, (64, 64, 3), np.uint8), tiffinfo=tags
    )
    assert api.enhance(tmp_path / "a.tif", tmp_path / "out").photos["a.tif"].corrections
    assert {tag: Image.open(tmp_path / "out/a.tif").tag_v2[tag] for tag in tags} == tags
