"""The issues that are logged while data is read."""

from collections import defaultdict

from codebrim_tools.storage.sources import escape_surrogates

# The description of each kind, and whether `check` counts it as an error.
ISSUE_KINDS = {
    "unreadable": ("unreadable images, left out", True),
    "malformed": ("malformed label files, left out", True),
    "missing_photo": ("label files or entries without an image, left out", True),
    "unlabelled": ("images without labels, left out", False),
    "negative": ("images without labels, taken as defect-free", False),
    "unlisted": ("images in none of the source's splits, left out", False),
    "listed_missing": ("entries of split lists that name no image", True),
    "split_missing": ("splits whose directory or list does not exist", False),
    "listed_twice": ("images listed in two splits, kept in the first", True),
    "background": ("boxes flagged Background, left out", False),
    "no_class": ("boxes with no flag set, left out", False),
    "no_class_patch": ("crops with no flag set, left out", False),
    "stray_labels": ("crops with several labels, in data that otherwise has one, left out", False),
    "unknown_class": ("patches of classes that the model does not know, left out", False),
    "superseded": ("further annotations of a Label Studio task, left out", False),
    "unselected": ("labels of classes that were not selected, left out", False),
    "swapped": ("boxes with swapped corners, put in order", False),
    "clipped": ("boxes past the image's edge, clipped", False),
    "no_area": ("boxes with no area inside the image, left out", True),
    "duplicate_box": ("boxes given twice, kept once", True),
    "unsupported_shape": ("points, tags and other shapes without an area, left out", False),
    "size_missing": ("size tags missing or 0, taken from the image", False),
    "size_scaled": ("images resized since labelling, boxes scaled", False),
    "size_wrong": ("size tags that do not fit the image, its pixels used", True),
    "exif_turned": ("images with an EXIF rotation, boxes turned upright", False),
    "exif_assumed": ("images with an EXIF rotation and an ambiguous size tag, boxes taken as upright", False),
    "exif_unknown": ("CODEBRIM labels read without their image, so that any EXIF rotation is missed", False),
    "flags_lost": ("boxes whose `difficult` flag the format cannot hold", False),
    "crowd_lost": ("crowd regions, which the format cannot hold (left out; VOC: marked difficult)", False),
    "masks_lost": ("masks, of which the format holds only the box", False),
    "mask_missing": ("boxes without a mask, written as filled rectangles", False),
    "renamed": ("images renamed, so that none overwrites another", False),
    "empty_mask": ("boxes whose mask has no pixel", False),
    "tiny_box": ("boxes under 2 pixels wide or high", False),
    "overlapping_boxes": ("pairs of nearly equal boxes of one class", False),
    "duplicate_photo": ("groups of near-duplicate images", False),
    "leak": ("groups of near-duplicate images that span splits", True),
    "trained_on": ("images or patches that the model was trained on, left out of its results", False),
    "tuned_on": ("images or patches that the model was tuned on, left out of its results", False),
}


class IssueLog(defaultdict[str, list[str]]):
    """What was repaired or skipped: for each of ISSUE_KINDS, one entry per occurrence, which names the file."""

    def __init__(self) -> None:
        super().__init__(list)

    def list_entries(self) -> dict[str, list[str]]:
        """The kinds that occurred, in the order of ISSUE_KINDS. File names that are not UTF-8 are escaped."""
        return {kind: [escape_surrogates(entry) for entry in self[kind]] for kind in ISSUE_KINDS if self.get(kind)}

    def count_excluded(self) -> dict[str, int]:
        """How many images or patches were not scored because the model was trained or tuned on them."""
        return {kind: len(self.get(kind, ())) for kind in ("trained_on", "tuned_on")}

    def format_lines(self) -> dict[str, str]:
        """For each kind that occurred: its meaning, how often, and the first example."""
        return {
            kind: f"{ISSUE_KINDS[kind][0]}: {len(entries)} ({entries[0][:200]}{', ...' * (len(set(entries)) > 1)})"
            for kind, entries in self.list_entries().items()
        }
