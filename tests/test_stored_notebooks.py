import json
from pathlib import Path

NOTEBOOKS = sorted((Path(__file__).parents[1] / "nbs").glob("**/[!.]*.ipynb"))


def test_no_notebook_stores_widget_state():
    """GitHub refuses to preview a notebook that does."""
    stored = [path for path in NOTEBOOKS if ".ipynb_checkpoints" not in path.parts]
    assert stored
    assert [path.name for path in stored if "widgets" in json.loads(path.read_bytes())["metadata"]] == []
