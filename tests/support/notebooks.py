"""Run a notebook's own cells in a real kernel."""

import json
import os
import re
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


class Sitting:
    def __init__(self, client, parameters):
        self._client, self._parameters, self.cells = client, parameters, list(client.nb.cells)

    def run(self, cell):
        """Returns its outputs. A string is run as a new cell."""
        cell = nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell
        self._client.nb.cells.append(cell)
        return self._client.execute_cell(cell, len(self._client.nb.cells) - 1).outputs

    def run_all(self, start=0, stop=None, skip=()):
        for cell in self.cells[start:stop]:
            tags = cell.metadata.get("tags", [])
            if cell.cell_type == "code" and not set(tags) & set(skip):
                self.run(cell)
            if "parameters" in tags:
                given = dict(self._parameters)
                self.run(f"SETTINGS |= {given.pop('SETTINGS')!r}\nglobals().update({given!r})")

    def index(self, tag):
        return next(index for index, cell in enumerate(self.cells) if tag in cell.metadata.get("tags", []))

    def said(self, tag):
        return text(self.cells[self.index(tag)].outputs)

    def announced_steps(self):
        return int(re.search(r"(\d+) in all", self.said("inspect"))[1])

    def interrupt_when(self, path):
        """As the stop button does, once that file has something in it."""
        kernel = int(text(self.run("import os; print(os.getpid())")))

        def wait():
            while not (path.exists() and path.read_text()):
                time.sleep(0.05)
            os.killpg(kernel, signal.SIGINT)

        threading.Thread(target=wait, daemon=True).start()


def text(outputs):
    return "".join(output.get("text", "") for output in outputs)


@contextmanager
def attempt(name, python, variables, folder, **parameters):
    spec = folder / "kernels" / "here"
    spec.mkdir(parents=True, exist_ok=True)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "here", "language": "python"}))
    manager = AsyncKernelManager(
        kernel_name="here", kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)])
    )
    book = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    nbformat.validate(book)
    client = NotebookClient(book, km=manager, timeout=900, allow_error_names=["KeyboardInterrupt"])
    client.reset_execution_trackers()
    with client.setup_kernel(env=dict(variables), cwd=str(folder), cleanup_kc=True):
        yield Sitting(client, parameters)
