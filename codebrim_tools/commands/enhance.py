"""`enhance`: copies of images, each with only the corrections that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codebrim_tools.imaging.discovery import find_images, sanitize_relative_path
from codebrim_tools.imaging.enhance import apply_corrections
from codebrim_tools.imaging.exif import encode_with_metadata, read_metadata
from codebrim_tools.imaging.image_io import read_image, read_image_bytes
from codebrim_tools.imaging.quality import QUALITY_MEASURES, ImageQuality, list_quality_issues, measure_image_quality
from codebrim_tools.storage.files import PathLike, write_file
from codebrim_tools.storage.output_directory import validate_output_directory, write_directory_atomically
from codebrim_tools.storage.sources import split_name
from codebrim_tools.storage.spreadsheet import format_csv
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.system.summary import summarize_fields

_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")


@dataclass(frozen=True)
class EnhancedImage:
    file: str  # relative to the output directory
    quality: ImageQuality  # of the original
    faults: list[str]
    corrections: list[str]


@dataclass(frozen=True)
class Enhancement:
    photos: dict[str, EnhancedImage]
    unreadable: list[str]

    __repr__ = summarize_fields


def enhance(photos: PathLike | Sequence[PathLike], out: PathLike) -> Enhancement:
    """An image that needs no correction is copied byte for byte. `out` must be new or empty."""
    validate_output_directory(Path(out))
    issues = IssueLog()
    files = find_images(photos, issues)
    input_paths = {sanitize_relative_path(name).casefold() for name in files}

    with write_directory_atomically(Path(out)) as staging_directory:

        def enhance_file(name: str) -> EnhancedImage:
            data, path = read_image_bytes(files[name]), sanitize_relative_path(name)
            pixels = read_image(files[name], None, data).pixels
            quality = measure_image_quality(pixels)
            pixels, corrections = apply_corrections(pixels, quality)
            if corrections:
                suffix = split_name(name)[2]
                output_suffixes, image_format = (".jpg", ".jpeg"), "JPEG"
                if suffix in _LOSSLESS_SUFFIXES:
                    output_suffixes, image_format = (".png", ".png"), "PNG"
                if suffix in (".tif", ".tiff") and read_metadata(data).is_georeferenced:
                    output_suffixes, image_format = (".tif", ".tiff"), "TIFF"
                data = encode_with_metadata(pixels, data, image_format)
                # A file whose format changes gets a name that no input has.
                while suffix not in output_suffixes and path.casefold() in input_paths:
                    path += output_suffixes[0]
            write_file(staging_directory / path, data)
            return EnhancedImage(path, quality, list_quality_issues(quality), corrections)

        images = dict(map_readable_images(enhance_file, list(files), "enhancing", issues))
        rows = [["image", "file", "faults", "corrections", *QUALITY_MEASURES]]
        for name, image in images.items():
            measures = [getattr(image.quality, measure) for measure in QUALITY_MEASURES]
            rows.append([name, image.file, " ".join(image.faults), " ".join(image.corrections), *measures])
        write_file(staging_directory / "enhance.csv", format_csv(rows, for_excel=True))
    return Enhancement(images, issues.list_entries().get("unreadable", []))
