"""The progress bar."""

import os
import sys
from typing import Any

from tqdm import tqdm

RUN = "SCALELAB_RUN"  # in the environment of a notebook that scalelab itself is running


def progress(title: str, total: int, delay_s: float = 0) -> "tqdm[Any]":
    layout = "{desc:<36} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}"
    in_lab = "ipykernel" in sys.modules and RUN not in os.environ  # JupyterLab paints stderr as an error
    stream = sys.stdout if in_lab else sys.stderr
    return tqdm(desc=title, total=total, file=stream, bar_format=layout, mininterval=1, delay=delay_s, smoothing=0)
