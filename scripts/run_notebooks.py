"""Run the notebooks, or those named: ``python -m scripts.run_notebooks``."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from jaxops._report.compiler import allow_missing_gpu

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    every = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
    parser.add_argument("paths", nargs="*", type=Path, default=every)
    parser.add_argument("--write", action="store_true", help="keep the new outputs")
    options = parser.parse_args()
    allow_missing_gpu()
    for path in options.paths:
        notebook, start = nbformat.read(path, 4), time.perf_counter()
        NotebookClient(notebook, timeout=1800, record_timing=False).execute()
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if options.write:
            nbformat.write(notebook, path)
