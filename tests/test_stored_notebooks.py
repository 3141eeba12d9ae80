import ast
import json
from pathlib import Path

NOTEBOOKS = sorted((Path(__file__).parents[1] / "nbs").glob("**/[!.]*.ipynb"))


def test_no_notebook_stores_widget_state():
    """GitHub refuses to preview a notebook that does."""
    stored = [path for path in NOTEBOOKS if ".ipynb_checkpoints" not in path.parts]
    assert stored
    assert [path.name for path in stored if "widgets" in json.loads(path.read_bytes())["metadata"]] == []


def _lines_of_code(source):
    definitions = (ast.ClassDef, ast.FunctionDef)
    firsts = (
        node.body[0]
        for node in ast.walk(ast.parse(source))
        if isinstance(node, definitions) and ast.get_docstring(node)
    )
    return len(source.splitlines()) - sum(each.end_lineno - each.lineno + 1 for each in firsts)


def test_no_cell_is_too_long_to_read():
    """Docstrings are not counted, as Shift-Tab must explain every argument."""
    cells = (
        (path, "".join(cell["source"]))
        for path in NOTEBOOKS
        for cell in json.loads(path.read_bytes())["cells"]
    )
    lengths = [
        (path.name, _lines_of_code(source)) for path, source in cells if source.startswith("#| export")
    ]
    assert len(lengths) > 100
    assert [(name, length) for name, length in lengths if length > 65] == []
