"""A survey as CSV tables and as GeoJSON."""

import numpy as np

from codebrim_tools.imaging.quality import QUALITY_MEASURES
from codebrim_tools.measurement.scale import Scale
from codebrim_tools.storage.files import format_json
from codebrim_tools.storage.spreadsheet import format_csv
from codebrim_tools.survey.results import Finding, Survey


def get_reference_resolution(scale: Scale) -> float:
    """The mm per pixel; under perspective, at the center of the reference rectangle."""
    return float(f"{scale.get_mm_per_pixel(np.mean(scale.corners or [(0, 0)], axis=0)):.10g}")


def format_findings_csv(survey: Survey, findings: list[Finding]) -> str:
    """The millimeter columns are omitted unless an image of `survey` has a scale, and the map columns likewise."""
    has_scale = any(map(survey.get_scale, survey.record.photos))
    columns = [index for index, name in enumerate(Finding._fields) if has_scale or not name.endswith(("_mm", "_mm2"))]
    if not any(image.georeference for image in survey.record.photos):
        columns = [index for index in columns if Finding._fields[index] not in ("map_x", "map_y", "crs")]
    return format_csv(([row[column] for column in columns] for row in [Finding._fields, *findings]), for_excel=True)


def format_images_csv(survey: Survey) -> str:
    heading = ["image", "inspected", "findings", "faults", "corrections", *QUALITY_MEASURES]
    heading += ["width", "height", "tile", "taken", "latitude", "longitude"]
    rows: list[list[object]] = [
        [*heading, "mm_per_pixel", "model", "classes_not_inspected", "unfamiliar", "scale_source"]
    ]
    for image in survey.inspected_images:
        scale = survey.get_scale(image)
        row = [image.name, "yes", sum(item.listed for item in survey.items[image.name])]
        row += [" ".join(image.quality_issues), " ".join(image.corrections)]
        row += [getattr(image.quality, name) for name in QUALITY_MEASURES]
        row += [
            *image.size,
            image.tile,
            image.taken,
            *(image.position or (None, None)),
            scale and get_reference_resolution(scale),
        ]
        row += [survey.get_model(image).name, ", ".join(survey.list_uninspected_classes(image))]
        rows.append([*row, "yes" if image.is_unfamiliar else "no", scale and scale.source])
    for failure in survey.record.failures:
        rows.append([failure.name, "no", None, failure.cause, *[None] * (len(rows[0]) - 4)])
    return format_csv(rows, for_excel=True)


def format_findings_geojson(survey: Survey) -> str | None:
    """The box of each row of findings.csv that has a longitude and latitude; None if none has."""
    features, georeferences = [], {image.name: image.georeference for image in survey.record.photos}
    for finding in survey.findings:
        x1, y1, x2, y2 = finding.x1, finding.y1, finding.x2, finding.y2
        corners, georeference = (
            np.array([(x1, y1), (x1, y2), (x2, y2), (x2, y1), (x1, y1)]),
            georeferences[finding.image],
        )
        if georeference and (ring := georeference.to_longitude_latitude(corners)) is not None:
            geometry = {"type": "Polygon", "coordinates": [ring.round(10)]}
            features.append({"type": "Feature", "geometry": geometry, "properties": finding._asdict()})
    return format_json({"type": "FeatureCollection", "features": features}) if features else None


def format_geojson(survey: Survey) -> str | None:
    """A point for each inspected image that has a position; None if none has."""
    features = []
    for image in survey.inspected_images:
        if image.position:
            items = [item for item in survey.items[image.name] if item.listed]
            properties = {"image": image.name, "position_of": "camera", "taken": image.taken, "findings": len(items)}
            properties["labels"] = ", ".join(sorted({label for item in items for label in item.labels}))
            properties["numbers"] = ", ".join(str(item.number) for item in items)
            geometry = {"type": "Point", "coordinates": image.position[::-1]}
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return format_json({"type": "FeatureCollection", "features": features}) if features else None
