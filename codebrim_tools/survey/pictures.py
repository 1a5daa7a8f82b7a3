"""The previews and crops in pictures/, and the images with drawn findings in annotated/ and masks/."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from codebrim_tools.imaging.discovery import sanitize_relative_path
from codebrim_tools.imaging.draw import draw_boxes, draw_mask_border, draw_masks, get_class_color
from codebrim_tools.imaging.enhance import apply_corrections
from codebrim_tools.imaging.image_io import DecodedImage, encode_jpeg, get_image_size, read_image, wrap_array
from codebrim_tools.imaging.mosaic import Mosaic, open_mosaic
from codebrim_tools.imaging.preview import compute_crop_window, render_preview
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.boxes import Array, rescale_boxes
from codebrim_tools.structures.class_names import is_thin_class
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.survey.generated_files import FileContents, GeneratedFiles
from codebrim_tools.survey.masks import Masks, encode_label_mask, format_label_directory
from codebrim_tools.survey.matching import ReviewItem
from codebrim_tools.survey.records import ImageResult, StoredMask
from codebrim_tools.survey.results import Survey
from codebrim_tools.survey.sources import open_original, read_original
from codebrim_tools.survey.store import SurveyImage
from codebrim_tools.system.errors import UnreadableImageError
from codebrim_tools.system.logging import logger
from codebrim_tools.system.parallel import map_in_threads, map_readable_images

PREVIEW_SIZE = 1024
CROP_SOURCE_SIZE = 2000
_MAX_CROP_SIZE = 480
_JPEG_QUALITY = 85
_BOX_MARGIN = 6  # pixels of a preview, between a mask and its box
_CRACK_MARGIN_FRACTION = 0.04  # of a crop's size, between a crack and the line around it

Pictures = dict[str, bytes]  # by path in the survey directory
HeatmapFunction = Callable[[DecodedImage, Array, int], Array]  # of an image, a box and its class index


def _pad_box(xyxy: Array, margin: float) -> Array:
    return xyxy + margin * np.array([-1, -1, 1, 1])


def _render_crop(image: DecodedImage, xyxy: Array, label: str, color: str, mask: StoredMask | None) -> bytes:
    """No line covers the defect: a mask is bordered from outside, and so is the box of a crack."""
    window = compute_crop_window(image, xyxy, context=1.2, min_extent=96)
    output_size = min(_MAX_CROP_SIZE, max(window[2:] - window[:2]))
    original_window = rescale_boxes(window, get_image_size(image.pixels), image.size)
    margin = round(_CRACK_MARGIN_FRACTION * output_size) + 1 if is_thin_class(label) else 1
    padded = _pad_box(xyxy, margin * max(original_window[2:] - original_window[:2]) / output_size)
    pixels = render_preview(image, [] if mask else [(padded, color, "")], window, output_size)
    if mask:
        pixels = draw_mask_border(pixels, original_window, mask.outline, color, margin)
    return encode_jpeg(pixels, _JPEG_QUALITY)


def _read_surroundings(
    mosaic: Mosaic, xyxy: Array, mask: StoredMask | None
) -> tuple[DecodedImage, Array, StoredMask | None]:
    """The part of `mosaic` around a box, with the box and the mask's outline in its pixels."""
    center, extent = (xyxy[:2] + xyxy[2:]) / 2, max(*(xyxy[2:] - xyxy[:2]), 96)
    left, top, right, bottom = np.clip([*center - extent, *center + extent], 0, mosaic.size * 2).astype(int).tolist()
    if mask:
        outline = [(np.reshape(contour, (-1, 2)) - (left, top)).ravel().tolist() for contour in mask.outline]
        mask = replace(mask, outline=outline)
    return mosaic.read_window((left, top, right, bottom), PREVIEW_SIZE), xyxy - (left, top, left, top), mask


def render_pictures(
    result: ImageResult,
    image: DecodedImage,
    crop_source: DecodedImage | Mosaic,
    classes: Sequence[str],
    masks: Masks,
    render_heatmap: HeatmapFunction | None = None,
) -> tuple[ImageResult, Pictures]:
    """`result` with its picture names, and the pictures. The page crops a small image's plain boxes itself."""
    preview = f"{result.key}.jpg"
    pictures = {preview: encode_jpeg(wrap_array(image.pixels, lambda _: PREVIEW_SIZE).pixels, _JPEG_QUALITY)}
    updated_boxes = []
    for index, box in enumerate(result.boxes):
        xyxy, label, mask, rendered = np.array(box.xyxy), next(iter(box.labels)), masks.get(box.mask or ""), {}
        class_index = classes.index(label)
        if isinstance(crop_source, Mosaic):
            region, xyxy, mask = _read_surroundings(crop_source, xyxy, mask)
        else:
            region = crop_source
        if mask or result.is_mosaic or max(image.size) > PREVIEW_SIZE:
            rendered["crop"] = _render_crop(region, xyxy, label, get_class_color(class_index), mask)
        if render_heatmap:
            heatmap = render_heatmap(region if result.is_mosaic else image, xyxy, class_index)
            rendered["heatmap"] = encode_jpeg(heatmap, _JPEG_QUALITY)
        names = {kind: f"{result.key}-{index}-{kind}.jpg" for kind in rendered}
        pictures |= {names[kind]: content for kind, content in rendered.items()}
        updated_boxes.append(replace(box, **names))
    result = replace(result, preview=preview, boxes=updated_boxes)
    return result, {f"pictures/{name}": content for name, content in pictures.items()}


def has_usable_pictures(result: ImageResult, files: GeneratedFiles) -> bool:
    return all(files.is_usable(f"pictures/{name}") for name in result.list_pictures())


def rebuild_pictures(files: GeneratedFiles) -> set[str]:
    """Render missing and damaged pictures from the originals. Returns the names of images left without a preview.

    A heatmap needs the model, so a damaged one is omitted until `detect --explain` inspects its image again.
    """
    store, issues = files.store, IssueLog()
    classes, masks = store.get_setting("classes"), store.read_masks()

    def render_image(stored: SurveyImage) -> tuple[ImageResult, Pictures]:
        usable_boxes = [
            box if files.is_usable(f"pictures/{box.heatmap}") else replace(box, heatmap=None)
            for box in stored.result.boxes
        ]
        result = replace(stored.result, boxes=usable_boxes)
        if result.is_mosaic:
            with open_mosaic(open_original(result, store.directory)) as mosaic:
                return render_pictures(result, mosaic.read_window(None, PREVIEW_SIZE), mosaic, classes, masks)
        image = read_original(
            result, store.directory, None if any(box.mask for box in result.boxes) else CROP_SOURCE_SIZE
        )
        # Repeats the stored corrections, since `review` and `remove` have no predictor.
        pixels, _ = apply_corrections(image.pixels, result.quality, tuple(result.corrections))
        image = DecodedImage(pixels, image.size, False)
        return render_pictures(result, image, image, classes, masks)

    images = [image for image in store.list_images() if not image.is_removed]
    incomplete = [image for image in images if not (image.result.preview and has_usable_pictures(image.result, files))]
    rebuilt = []
    for image, (result, pictures) in map_readable_images(render_image, incomplete, "rebuilding pictures", issues):
        files.write_files((path, content) for path, content in pictures.items() if not files.is_usable(path))
        rebuilt.append(image._replace(result=result))
    store.save_images(rebuilt)
    for message in issues["unreadable"]:
        logger.warning("The report lacks a picture of %s", message)
    names = {image.result.name for image in incomplete if not files.is_usable(f"pictures/{image.result.preview}")}
    return names - {image.result.name for image in rebuilt}


def load_preview(files: GeneratedFiles, image: ImageResult) -> bytes | None:
    """The JPEG preview of `image`, from pictures/ or else from its original; None if both are lost."""
    if files.is_usable(f"pictures/{image.preview}"):
        return (files.directory / f"pictures/{image.preview}").read_bytes()
    try:
        return encode_jpeg(read_original(image, files.directory, PREVIEW_SIZE).pixels, _JPEG_QUALITY)
    except UnreadableImageError:
        return None


def draw_findings(
    directory: Path, survey: Survey, image: ImageResult, format_caption: Callable[[ReviewItem], str]
) -> Array:
    """The preview of `image`, with the mask, box and caption of each listed finding."""
    pixels = read_image(FileRef.from_path(directory / f"pictures/{image.preview}")).pixels
    boxes, outlines, margin = [], [], _BOX_MARGIN * image.size[0] / pixels.shape[1]
    for item in survey.list_listed_items(image):
        color = get_class_color(survey.record.classes.index(item.labels[0]))
        mask = next(filter(None, (survey.get_mask(image, item, label) for label in item.labels)), None)
        boxes.append((_pad_box(np.array(item.xyxy), margin if mask else 0), color, format_caption(item)))
        outlines += [(mask.outline, color)] if mask else []
    if outlines:
        pixels = draw_masks(pixels, np.array([0, 0, *image.size]), outlines)
    return draw_boxes(DecodedImage(pixels, image.size, False), boxes)


def render_annotated_images(files: GeneratedFiles, survey: Survey, images: Sequence[ImageResult]) -> FileContents:
    """The files of annotated/, for those of `images` that have listed findings. Each needs a usable preview."""

    def format_caption(item: ReviewItem) -> str:
        scores = item.box.labels if item.box else {}
        return ", ".join(f"{name} {scores[name].final:.2f}" if name in scores else name for name in item.labels)

    def render_image(image: ImageResult) -> tuple[str, bytes]:
        pixels = draw_findings(files.directory, survey, image, format_caption)
        name = sanitize_relative_path(image.name) + ("" if image.name.endswith(".jpg") else ".boxes.jpg")
        return f"annotated/{name}", encode_jpeg(pixels, _JPEG_QUALITY)

    with_findings = [image for image in images if survey.list_listed_items(image)]
    return map_in_threads(render_image, with_findings, "drawing findings")


def render_mask_files(survey: Survey) -> FileContents:
    """The files of masks/: one for each image and each label of its listed findings."""

    def render_file(entry: tuple[ImageResult, str]) -> tuple[str, bytes]:
        image, label = entry
        path = f"masks/{format_label_directory(label)}/{sanitize_relative_path(image.name)}.png"
        return path, encode_label_mask(survey.list_listed_items(image), label, survey.masks, image.size)

    entries = [
        (image, label)
        for image in survey.record.photos
        for label in sorted({label for item in survey.list_listed_items(image) for label in item.labels})
    ]
    return map_in_threads(render_file, entries, "writing masks")
