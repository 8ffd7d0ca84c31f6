"""docs/notebook.ipynb, and an interrupt, in a real Jupyter kernel."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.commands import ROOT, TINY, status_of, with_sslrun

NOTEBOOK = ROOT / "docs" / "notebook.ipynb"


def executed(notebook, **options):
    """Returns the code cells, with their outputs. The kernel is this interpreter's, whatever others are installed."""
    client = NotebookClient(notebook, resources={"metadata": {"path": str(Path.cwd())}}, **options)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []
    client.execute(env=with_sslrun() | {"IPYTHONDIR": str(Path("ipython").resolve())}, cleanup_kc=True)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def test_the_notebook_is_valid_and_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_the_notebook_goes_from_a_dataset_to_an_exported_backbone():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    _, training, *_, last = executed(notebook, timeout=600)
    print(printed(training))
    assert "Finished at step 80" in printed(training) and "Better than the untrained" in printed(training)
    assert re.search(r"step\s[1-9]\d/80", json.dumps(notebook.metadata.widgets, ensure_ascii=False))
    assert "step 80/80" not in printed(training)
    assert last.outputs[-1].data["text/plain"] == "True" and Path("patterns.safetensors").exists()


@pytest.mark.slow
def test_interrupting_the_kernel_saves_and_the_next_cell_continues():
    prepare = f"""
import os, signal, threading, time
import numpy as np, sslrun

keys = {[*TINY, "train.steps=100000", "run.dir=run"]!r}
images = list(np.random.default_rng(0).integers(0, 256, (24, 16, 16, 3), np.uint8))

def interrupt_as_jupyter_does():
    while not os.path.exists("run/metrics.jsonl") or "train/loss" not in open("run/metrics.jsonl").read():
        time.sleep(0.1)
    os.killpg(0, signal.SIGINT)

assert os.getpgrp() == os.getpid()
threading.Thread(target=interrupt_as_jupyter_does).start()
"""
    again = """
import json
step = json.load(open("run/status.json"))["step"]
sslrun.train(*keys, f"train.stop_at={step + 1}", dataset=images).step - step
"""
    sources = [prepare, "sslrun.train(*keys, dataset=images)", again]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    _, interrupted, continued = executed(notebook, timeout=120, allow_error_names=["KeyboardInterrupt"])
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt" and "by SIGINT" in printed(interrupted)
    assert continued.outputs[-1].data["text/plain"] == "1" and status_of("run")["state"] == "stopped"
