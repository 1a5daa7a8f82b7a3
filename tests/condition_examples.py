"""Defects of known size, and a condition report that contains each kind of entry."""

import io

import numpy as np
from PIL import Image

from codebrim_tools.report.condition_report import Change, ChangeSide, Comparison, ConditionReport, ReportImage
from codebrim_tools.survey.conditions import read_limits
from codebrim_tools.survey.defects import Defect, DefectSize, DefectView
from codebrim_tools.survey.elements import Element
from codebrim_tools.survey.quantities import assess_conditions

SCALE = np.diag([2.0, 2.0, 1.0])  # 2 mm per pixel
DECK = Element("12", "Deck", "reinforced concrete", 20, "m²")
GIRDER = Element("109", "Girder G1", "prestressed concrete", 12, "m")
COLUMN = Element("205", "Column P2", "RC", 1, "each")
ABUTMENT = Element("215", "North abutment", "RC", 30, "ft")


def make_patch(number, xyxy, label="Spallation", image="deck.jpg", homography=SCALE, **fields):
    factor = 1 if homography is None else 2
    width, height = factor * (xyxy[2] - xyxy[0]), factor * (xyxy[3] - xyxy[1])
    unit = "px" if homography is None else "mm"
    size = DefectSize(unit=unit, area=width * height, extent=float(np.hypot(width, height)), is_from_box=True)
    views = [DefectView(image, xyxy, homography=homography)]
    return Defect(number=number, labels=[label], views=views, size=size, **fields)


def make_crack(number, xyxy, width, image="deck.jpg", uncertainty=0.0, **fields):
    line = np.array(xyxy, float).reshape(2, 2)
    length = 2 * float(np.linalg.norm(line[1] - line[0]))
    size = DefectSize(unit="mm", length=length, width=width, width_uncertainty=uncertainty)
    outline = np.concatenate([line + np.array([3, -3]), line[::-1] - (3, -3)])
    return Defect(
        number=number, labels=["Crack"], views=[DefectView(image, xyxy, [outline], [line], SCALE)], size=size, **fields
    )


def load_gray_jpeg():
    buffer = io.BytesIO()
    Image.new("RGB", (200, 150), "gray").save(buffer, "JPEG")
    return buffer.getvalue()


def make_report(load_jpeg=load_gray_jpeg, note="Hollow sound around it", **fields):
    defects = [
        make_patch(1, (100, 100, 350, 300), is_reviewed=True, note=note),
        make_patch(2, (250, 100, 600, 300), "Efflorescence", is_reviewed=True),
        make_crack(3, (200, 600, 700, 600), 0.32, uncertainty=0.05),
        make_crack(5, (400, 100, 450, 600), 0.15, "girder.jpg", is_reviewed=True),
        make_patch(8, (300, 200, 600, 500), "ExposedBars", "column.jpg", None, inspector_state=4, is_reviewed=True),
    ]
    image_elements = {"deck.jpg": DECK.id, "girder.jpg": GIRDER.id, "column.jpg": COLUMN.id}
    scales = {"deck.jpg": SCALE, "girder.jpg": SCALE, "column.jpg": None, "overview.jpg": None, "old.jpg": SCALE}
    deck, girder, column, overview, old = (
        ReportImage(name=name, size=(1000, 750), load_jpeg=load_jpeg, homography=scale, scale_source="marker")
        for name, scale in scales.items()
    )

    def make_side(image, defect):
        return ChangeSide(image, defect.views[0], defect.number, defect.size)

    changes = [
        Change("unchanged", ["Spallation"], make_side(old, defects[0]), make_side(deck, defects[0])),
        Change(
            "grown", ["Crack"], make_side(old, make_crack(7, (200, 600, 500, 600), 0.3)), make_side(deck, defects[2])
        ),
        Change("new", ["Crack"], ChangeSide(old, defects[3].views[0]), make_side(girder, defects[3])),
    ]
    defaults = {
        "assessment": assess_conditions([DECK, GIRDER, COLUMN, ABUTMENT], defects, image_elements, read_limits()),
        "images": [deck, girder, column, overview],
        "structure": "Mill Road Bridge",
        "date": "2026-05-04",
        "inspector": "A. Müller",
        "firm": "Example Engineering",
        "not_inspected": [("broken.jpg", "truncated file")],
        "comparison": Comparison("2024-04-30", changes),
    }
    return ConditionReport(**defaults | fields)
