import json
import shutil
import subprocess
import sys

from builders import format_annotation_xml, write_image, write_labelled_image, write_text

from codebrim_tools import api


def test_a_valid_dataset_passes(tmp_path, run_cli):
    for seed, stem in enumerate("ab"):
        objects = [((1, 1, 50, 50), ["Crack"]), ((61, 1, 90, 20), ["ExposedBars", "CorrosionStain"])]
        write_labelled_image(tmp_path / "in", stem, objects, seed=seed)
    status, stdout, _ = run_cli("check", tmp_path / "in", "--json", tmp_path / "a.json")
    report = json.loads((tmp_path / "a.json").read_text())
    assert (status, report["errors"], report["photos"], report["boxes"]) == (0, 0, {"all": 2}, 4)
    assert report["co_occurrence"]["boxes"][3][4] == 2
    assert report["box_share_of_photo"]["Crack"]["median"] == 0.5
    assert "Errors: 0" in stdout


def test_every_kind_of_issue_is_listed(tmp_path, run_cli):
    root, box = tmp_path / "in", ((11, 11, 40, 40), ["Crack"])
    write_labelled_image(
        root / "train", "<script>", [box, box, ((11, 11, 41, 40), ["Crack"]), ((200, 1, 300, 9), ["Crack"])], seed=1
    )
    write_labelled_image(root / "train", "thin", [((5, 5, 5, 40), ["Crack"])], seed=2)
    write_labelled_image(root / "test", "copy", seed=2)
    write_labelled_image(root / "train", "cut", size=(600, 400), seed=3)
    truncated = root / "train/images/cut.jpg"
    truncated.write_bytes(truncated.read_bytes()[:3000])
    write_image(root / "train/images/turned.jpg", orientation=6, seed=4)
    write_text(root / "train/annotations/turned.xml", format_annotation_xml([box], (77, 70)))
    write_text(root / "train/annotations/lost.xml", format_annotation_xml([box]))
    write_text(root / "train/annotations/broken.xml", "<annotation>")
    status, _, _ = run_cli("check", root, "--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    problems = json.loads((tmp_path / "a.json").read_text())["problems"]
    kinds = "unreadable malformed missing_photo no_area duplicate_box size_wrong"
    kinds += " exif_turned tiny_box overlapping_boxes leak"
    assert status == 1
    assert {kind: len(item["entries"]) for kind, item in problems.items()} == dict.fromkeys(kinds.split(), 1)
    page = (tmp_path / "a.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "data:image/jpeg" in page


def test_a_model_ranks_injected_label_errors_first(tmp_path, synthetic_dataset, trained_run):
    root = shutil.copytree(synthetic_dataset, tmp_path / "in")
    get_label_path = lambda index: root / f"annotations/p{index:03d}.xml"  # noqa: E731
    lines = get_label_path(1).read_text().splitlines()
    get_label_path(1).write_text("\n".join(lines[:2] + lines[3:]))
    swapped = get_label_path(7).read_text().replace(">1</", ">0</").replace("<Efflorescence>0", "<Efflorescence>1", 1)
    get_label_path(7).write_text("\n".join(swapped.splitlines()[:3] + get_label_path(7).read_text().splitlines()[3:]))
    before, _, after = get_label_path(13).read_text().partition("<xmax>")
    get_label_path(13).write_text(f"{before}<xmax>128{after[after.index('<') :]}")
    suspects = api.check(root, model=trained_run).suspects
    top = {(item.image, item.kind) for item in suspects[:8]}
    assert {("images/p001.jpg", "missing"), ("images/p007.jpg", "wrong_class"), ("images/p013.jpg", "loose")} <= top


def test_convert_and_check_import_neither_torch_nor_pandas(tmp_path):
    script = (
        "import sys; from codebrim_tools import api; api.convert(*sys.argv[1:]); api.check(sys.argv[2]);"
        "assert not {'torch', 'pandas'} & sys.modules.keys()"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", script, write_labelled_image(tmp_path / "in"), tmp_path / "out"]
        ).returncode
        == 0
    )
