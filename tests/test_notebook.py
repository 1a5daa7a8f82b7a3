"""The example notebook, in a real kernel. Only its data, network and durations are made small."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_example_notebook_shows_tables_and_charts(tmp_path, small_cfg):
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/example.ipynb", 4)
    substitutions = {
        "yolov4-resnet18": small_cfg.as_posix(),
        "128": "64",
        "100": "2",
        "200": "24",
        "seeds = 3": "seeds = 1",
    }
    for cell in notebook.cells:
        for old, new in reversed(substitutions.items()):
            cell.source = cell.source.replace(old, new)

    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert [sum(kind in data for data in results) for kind in ("image/png", "text/html")] == [3, 2]
    assert results[0]["text/plain"].startswith("TrainingResult(path=")
    assert "iteration 2: val mAP" in "".join(output.get("text", "") for output in outputs)
    assert (tmp_path / "runs/notebook/charts/loss.pdf").read_bytes().startswith(b"%PDF")
