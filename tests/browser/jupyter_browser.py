"""A real notebook in Chromium, for the browser tests and for screenshots.

    with open_notebook(folder, theme="dark") as notebook:
        output = notebook.run("import seqlab as sl; sl.ScheduleExplorer()")
        output.get_by_role("button", name="Pin").click()
        output.screenshot(path="schedules.png")

The front end is Notebook 6 where that is installed, and JupyterLab otherwise.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from playwright.sync_api import sync_playwright

CLASSIC = any(found.version.startswith("6.") for found in distributions(name="notebook"))
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_PATIENCE = 120  # seconds; a cell that imports torch on a busy machine needs many of them

_LAB_OPTIONS = [
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
]
_LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "cell-toolbar-extension/plugin": {"showToolbar": False},
}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _server(folder):
    """The address and token of a server for `folder`, which reads none of the user's configuration."""
    with TemporaryDirectory() as scratch:
        home, token = Path(scratch), secrets.token_hex(16)
        for name, values in _LAB_SETTINGS.items():
            file = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        own = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
        own += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
        environment = os.environ | {name: str(home / name) for name in own} | {"JUPYTER_TOKEN": token}
        command = [sys.executable, "-m", *(["notebook"] if CLASSIC else ["jupyterlab", *_LAB_OPTIONS])]
        command += ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={_free_port()}"]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            yield _address(process, home), token
        finally:
            process.terminate()  # the server then ends its kernels
            process.wait(_PATIENCE)


def _address(process, home):
    deadline = time.monotonic() + _PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
        for file in (home / "JUPYTER_RUNTIME_DIR").glob("*server-*.json"):
            if (text := file.read_text()).endswith("}"):
                return f"http://127.0.0.1:{json.loads(text)['port']}"
    raise RuntimeError(f"The notebook server did not start:\n{(home / 'log').read_text()}")


class _Notebook:
    """An open notebook. `page` is Playwright's, and outputs are its locators."""

    def __init__(self, page, file):
        self.page, self.file = page, file

    def load(self, address):
        """Open the notebook at `address`, and wait for its kernel."""
        self.page.goto(address, timeout=1000 * _PATIENCE)
        self.page.wait_for_function(self._READY, timeout=1000 * _PATIENCE)
        self._prepare()

    @contextmanager
    def reopened(self):
        """Save the notebook, and open a copy of the file in another tab, with a new kernel."""
        self.page.evaluate(self._SAVE)
        copy = Path(shutil.copy(self.file, self.file.with_stem(secrets.token_hex(4))))
        with self.page.context.new_page() as page:
            notebook = type(self)(page, copy)
            notebook.load(self.page.url.replace(self.file.name, copy.name))
            yield notebook

    @contextmanager
    def narrowed(self, width):
        """Within the block, the window is `width` pixels wide."""
        before = self.page.viewport_size
        self.page.set_viewport_size(before | {"width": width})
        try:
            yield
        finally:
            self.page.set_viewport_size(before)

    def start(self, code):
        """Begin to run `code` in a new last cell, and give that cell's output."""
        return self.output(self.page.evaluate(self._START, code))

    def run(self, code):
        """Run `code` in a new last cell, and give its output once it has ended without an error."""
        output = self.start(code)
        self.wait()
        return output

    def run_all(self):
        """Run every cell."""
        self.page.evaluate(self._RUN_ALL)
        self.wait()

    @property
    def busy(self):
        """Whether a cell is running."""
        return not self.page.evaluate(self._IDLE)

    def wait(self):
        """Wait for the cells that are running, and raise the error of any that failed."""
        self.page.wait_for_function(self._IDLE, timeout=1000 * _PATIENCE)
        if errors := self.page.evaluate(self._ERRORS):
            self.clear()
            raise RuntimeError("\n".join(line for error in errors for line in error["traceback"]))

    def output(self, index):
        """The output of the cell at `index`. It includes a widget's static copy, which is hidden at first."""
        return self.page.locator(self._CELL).nth(index).locator(self._OUTPUT).first

    def interrupt(self):
        """Interrupt the kernel, as the toolbar's button does."""
        self.page.evaluate(self._INTERRUPT)

    def clear(self):
        """Remove every output. The kernel keeps its variables."""
        self.page.evaluate(self._CLEAR)


class _Lab(_Notebook):
    _PATH = "doc/tree"
    _CELL, _OUTPUT = ".jp-Notebook .jp-Cell", ".jp-Cell-outputArea"
    _READY = "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    _START = """code => {
        const book = jupyterapp.shell.currentWidget.content, index = book.widgets.length;
        book.model.sharedModel.addCell({cell_type: 'code', source: code, metadata: {trusted: true}});
        book.activeCellIndex = index;
        window.busy = true;
        jupyterapp.commands.execute('notebook:run-cell').finally(() => window.busy = false);
        return index;
    }"""
    _RUN_ALL = """() => {
        window.busy = true;
        jupyterapp.commands.execute('notebook:run-all-cells').finally(() => window.busy = false);
    }"""
    _IDLE = "!window.busy"
    _ERRORS = """jupyterapp.shell.currentWidget.content.model.toJSON().cells
        .flatMap(cell => cell.outputs ?? []).filter(output => output.output_type === 'error')"""
    _INTERRUPT = "jupyterapp.commands.execute('notebook:interrupt-kernel')"
    _SAVE = "jupyterapp.shell.currentWidget.context.save()"
    _CLEAR = "jupyterapp.commands.execute('notebook:clear-all-cell-outputs')"

    def set_theme(self, theme):
        """Switch to the "light" or the "dark" theme."""
        name = f"JupyterLab {theme.title()}"
        self.page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', {theme})", name)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _prepare(self):
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")


class _Classic(_Notebook):
    _PATH = "notebooks"
    _CELL, _OUTPUT = "#notebook-container .cell", ".output"
    _READY = "window.Jupyter?.notebook?.kernel?.info_reply?.status && Jupyter.notebook.kernel.widget_manager"
    _START = """code => {
        const cell = Jupyter.notebook.insert_cell_at_bottom('code');
        cell.set_text(code);
        cell.execute();
        return Jupyter.notebook.ncells() - 1;
    }"""
    _RUN_ALL = "Jupyter.notebook.execute_all_cells()"
    _IDLE = "!document.querySelector('.cell.running') && !Jupyter.notebook.kernel_busy"
    _ERRORS = """Jupyter.notebook.get_cells()
        .flatMap(cell => cell.output_area?.outputs ?? []).filter(output => output.output_type === 'error')"""
    _INTERRUPT = "Jupyter.notebook.kernel.interrupt()"
    _SAVE = "Jupyter.notebook.save_notebook().then(() => null)"
    _CLEAR = "Jupyter.notebook.clear_all_output()"

    def set_theme(self, theme):
        if theme != "light":
            raise ValueError("Notebook 6 has only a light theme.")

    def _prepare(self):
        self.page.evaluate("Jupyter.notebook.set_autosave_interval(0)")
        self.page.evaluate("require('notebook/js/outputarea').OutputArea.auto_scroll_threshold = -1")


@contextmanager
def open_notebook(folder, name="scratch.ipynb", *, theme="light", width=1150, height=1600):
    """The notebook `name` in `folder`, made empty if it is not there, with a kernel of this interpreter."""
    if not (file := Path(folder, name)).exists():
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), file)
    # No name resolves, so the page can reach nothing but the server.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with (
        _server(folder) as (address, token),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        page = browser.new_context(viewport={"width": width, "height": height}).new_page()
        notebook = (_Classic if CLASSIC else _Lab)(page, file)
        notebook.load(f"{address}/{notebook._PATH}/{name}?token={token}")
        notebook.set_theme(theme)
        yield notebook
