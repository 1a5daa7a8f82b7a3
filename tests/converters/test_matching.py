"""Matching labels, lists and detections to images and classes."""

import unicodedata
import zipfile

import pytest
from builders import list_boxes, read_directory_contents, write_text
from label_cases import (
    COCO_A,
    COCO_B,
    CRACK_A,
    NAMES_TEXT,
    SPALLATION_B,
    YOLO_A,
    YOLO_B,
    build_coco,
    read_boxes,
    write_files,
)

from codebrim_tools import api
from codebrim_tools.converters.read import read_dataset

HEADER = "image,label,score,x1,y1,x2,y2\n"
FLIGHTS = {"obj.names": NAMES_TEXT, "flight1/DJI_0001.JPG": None, "flight2/DJI_0002.JPG": None}
FLIGHTS |= {"flight1/DJI_0001.txt": f"0 {YOLO_A}", "flight2/DJI_0002.txt": f"0 {YOLO_A}"}


def list_splits(root):
    return {sample.name.rpartition("/")[2]: sample.split for sample in read_dataset(root).samples}


def evaluate_results(tmp_path, files, results, **options):
    rows = [{"image_id": image, "category_id": label, "bbox": bbox, "score": 0.9} for image, label, bbox in results]
    write_files(tmp_path, {"results.json": rows})
    return api.evaluate(write_files(tmp_path / "data", files), detections=tmp_path / "results.json", **options).map


def write_unflagged_zip(tmp_path, name, encoding):
    """An archive in which the member `name` is stored in `encoding`, without the flag for UTF-8."""
    stored = name.encode(encoding)
    placeholder = "x" * (len(stored) - 4) + ".jpg"
    document = build_coco([{"bbox": COCO_A}, {"image_id": 2, "category_id": 2, "bbox": COCO_B}], {1: "a.jpg", 2: name})
    write_files(tmp_path / "in", {"_annotations.coco.json": document, "a.jpg": None, placeholder: None})
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for member, content in read_directory_contents(tmp_path / "in").items():
            archive.writestr(member, content)
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), stored))
    return path


@pytest.mark.parametrize("subdirectory", ["", "100MEDIA/"])
@pytest.mark.parametrize("has_other_image", [True, False])
def test_a_label_is_not_paired_with_another_flights_image(tmp_path, subdirectory, has_other_image):
    first, second = f"flight1/{subdirectory}DJI_000", f"flight2/{subdirectory}DJI_000"
    files = {"obj.names": NAMES_TEXT, f"{first}1.JPG": None, f"{second}1.txt": f"1 {YOLO_B}"}
    for stem in [f"{first}2", f"{second}3"][: 1 + has_other_image]:
        files |= {f"{stem}.JPG": None, f"{stem}.txt": f"0 {YOLO_A}"}
    dataset = read_dataset(write_files(tmp_path, files))
    assert list(list_boxes(dataset).values()) == [[CRACK_A]] * (1 + has_other_image)
    assert dataset.issues["missing_photo"] == [f"{second}1.txt"]


def test_a_coco_entry_is_not_paired_with_another_splits_image(tmp_path):
    files = {"train/a.jpg": None, "train/_annotations.coco.json": build_coco([{"bbox": COCO_A}]), "valid/b.jpg": None}
    files["valid/_annotations.coco.json"] = build_coco([{"bbox": COCO_B}], {1: "a.jpg", 2: "b.jpg"})
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.issues.list_entries() == {"missing_photo": ["valid/_annotations.coco.json: a.jpg"]}


def test_directories_named_in_another_unicode_form(tmp_path):
    files = {"data.yaml": "train: Brücke\nval: Stütze\nnames: [Crack]"}
    for stem in ("Brücke/a", "Stütze/b", "Stütze/c", "Stütze/d"):
        decomposed = unicodedata.normalize("NFD", stem)
        files |= {f"{decomposed}.jpg": None, f"{decomposed}.txt": f"0 {YOLO_A}"}
    assert list_splits(write_files(tmp_path, files)) == {
        "a.jpg": "train",
        "b.jpg": "val",
        "c.jpg": "val",
        "d.jpg": "val",
    }


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_percent_encoded_names(tmp_path, format):
    annotations = [{"bbox": COCO_A}, {"image_id": 2, "category_id": 2, "bbox": COCO_B}]
    labels = {
        "yolo": {"classes.txt": NAMES_TEXT, "labels/a.txt": f"0 {YOLO_A}", "labels/cul%C3%A9e%201.txt": f"1 {YOLO_B}"},
        "coco": {"result.json": build_coco(annotations, {1: "a.jpg", 2: "images/cul%C3%A9e%201.jpg"})},
    }
    files = {"images/a.jpg": None, "images/culée 1.jpg": None} | labels[format]
    assert read_boxes(tmp_path, files) == {"a.jpg": [CRACK_A], "culée 1.jpg": [SPALLATION_B]}


def test_utf8_member_names_without_their_flag(tmp_path):
    dataset = read_dataset(write_unflagged_zip(tmp_path, "Brücke.jpg", "utf-8"))
    assert list_boxes(dataset) == {"a.jpg": [CRACK_A], "Brücke.jpg": [SPALLATION_B]}


def test_member_names_in_a_legacy_code_page_are_refused(tmp_path, run_failing_command):
    path = write_unflagged_zip(tmp_path, "桥墩.jpg", "gbk")
    assert "encoding of the member names" in run_failing_command("convert", path, tmp_path / "out")


def test_quoted_windows_paths_in_a_list(tmp_path):
    files = {"obj.names": NAMES_TEXT, "train.txt": "images/a.jpg\r\n"}
    files["val.txt"] = "".join(f'"D:\\site data\\images\\{stem}.jpg"\r\n' for stem in "bcd")
    for stem in "abcd":
        files |= {f"images/{stem}.jpg": None, f"labels/{stem}.txt": f"0 {YOLO_A}"}
    assert list_splits(write_files(tmp_path, files)) == {
        "a.jpg": "train",
        "b.jpg": "val",
        "c.jpg": "val",
        "d.jpg": "val",
    }


def test_synology_thumbnails_are_ignored(tmp_path):
    files = {"obj.names": NAMES_TEXT, "a.jpg": None, "a.txt": "", "@eaDir/a.jpg/SYNOPHOTO_THUMB_XL.jpg": None}
    assert list(list_boxes(read_dataset(write_files(tmp_path, files), api.ReadOptions(negatives=True)))) == ["a.jpg"]


@pytest.mark.parametrize("image_ids", [(1, 2, 3), (0, 1, 2)])
def test_image_ids_are_all_ids_or_all_stems(tmp_path, image_ids):
    boxes = [COCO_A, COCO_B, [90, 5, 40, 30]]
    annotations = [{"image_id": key, "bbox": bbox} for key, bbox in enumerate(boxes)]
    files = {"a.json": build_coco(annotations, {0: "1.jpg", 1: "2.jpg", 2: "3.jpg"})}
    assert evaluate_results(tmp_path, files, zip(image_ids, [1] * 3, boxes, strict=True)) == 1


def test_category_ids_are_those_of_the_scored_split(tmp_path):
    files = {}
    for split, crack, spallation in (("train", 1, 2), ("valid", 2, 1)):
        annotations = [{"category_id": crack, "bbox": COCO_A}, {"category_id": spallation, "bbox": COCO_B}]
        categories = {crack: "Crack", spallation: "Spallation", 3: "ExposedBars"}
        files[f"{split}/_annotations.coco.json"] = build_coco(annotations, {1: f"{split}.jpg"}, categories)
    results = [(1, 2, COCO_A), (1, 1, COCO_B)]
    assert evaluate_results(tmp_path, files, results, split="val") == 1
    with pytest.raises(api.CodebrimError, match="category ids differ"):
        evaluate_results(tmp_path, files, results, split="all")


@pytest.mark.parametrize("data_start", [0, 1])
def test_category_ids_that_are_off_by_one_are_refused(tmp_path, data_start):
    annotations = [{"category_id": data_start + 1, "bbox": COCO_A}]
    files = {"a.json": build_coco(annotations, categories=dict(enumerate(NAMES_TEXT.split(), data_start)))}
    results = [(1, 2 - data_start, COCO_A)]
    with pytest.raises(api.CodebrimError, match="--first-id"):
        evaluate_results(tmp_path, files, results)
    assert evaluate_results(tmp_path, files, results, first_id=1 - data_start) == 1


def test_normalized_results_are_refused(tmp_path):
    with pytest.raises(api.CodebrimError, match="normalized"):
        evaluate_results(tmp_path, {"a.json": build_coco([{"bbox": COCO_A}])}, [(1, 1, [0.1, 0.1, 0.3, 0.3])])


@pytest.mark.parametrize(
    ("name", "encoding", "row"),
    [
        ("findings.csv", "cp1252", "Brücke.jpg;1;Crack;0,9;20,5;10;80;40"),
        ("findings.txt", "utf-16", "Brücke.jpg\t1\tCrack\t0.9\t20.5\t10\t80\t40"),
    ],
)
def test_findings_saved_by_excel(tmp_path, name, encoding, row):
    header = row[10].join(["image", "finding", "label", "score", "x1", "y1", "x2", "y2"])
    data = write_files(tmp_path / "in", {"obj.names": NAMES_TEXT, "Brücke.jpg": None, "Brücke.txt": f"0 {YOLO_A}"})
    assert api.evaluate(data, detections=write_text(tmp_path / name, f"{header}\r\n{row}\r\n", encoding)).map == 1


@pytest.mark.parametrize(("delimiter", "score", "corner"), [(",", "1", '"1,200"'), (";", "0,9", "1.200")])
def test_a_thousands_separator_is_not_a_decimal_mark(tmp_path, delimiter, score, corner):
    row = delimiter.join(["flight1/DJI_0001.JPG", "Crack", score, "0", "0", corner, "40"])
    path = write_text(tmp_path / "d.csv", HEADER.replace(",", delimiter) + row)
    with pytest.raises(api.CodebrimError, match=r"row 2: .* is ambiguous"):
        api.evaluate(write_files(tmp_path / "in", FLIGHTS), detections=path)


@pytest.mark.parametrize("directory", ["flight2", "flight3"])
def test_a_detection_of_another_flight_is_not_scored(tmp_path, run_cli, directory):
    rows = "flight1/DJI_0001.JPG,Crack,0.8,20,10,80,40\nflight2/DJI_0002.JPG,Crack,0.8,20,10,80,40\n"
    path = write_text(tmp_path / "findings.csv", f"{HEADER}{rows}{directory}/DJI_0001.JPG,Crack,0.9,120,50,180,90\n")
    assert api.evaluate(write_files(tmp_path / "in", FLIGHTS), detections=path).map == 1
    assert f"not scored: {directory}/DJI_0001.JPG" in run_cli("eval", tmp_path / "in", "--detections", path)[2]


def test_two_images_of_the_detections_that_fit_one_of_the_data(tmp_path):
    data = write_files(tmp_path / "in", {"obj.names": NAMES_TEXT, "a.jpg": None, "a.txt": f"0 {YOLO_A}"})
    path = write_text(tmp_path / "d.csv", f"{HEADER}x/a.jpg,Crack,0.8,20,10,80,40\ny/a.jpg,Crack,0.9,1,1,9,9\n")
    with pytest.raises(api.CodebrimError, match=r"x/a\.jpg, y/a\.jpg could each be a\.jpg"):
        api.evaluate(data, detections=path)
