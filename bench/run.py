"""Runs each benchmark in a process of its own: all, or those named. Needs Linux."""

import subprocess
import sys
from pathlib import Path

cases = sorted(Path(__file__).with_name("cases").glob("*.*"))
for case in cases:
    if len(sys.argv) == 1 or case.stem in sys.argv[1:]:
        command = ["Rscript"] if case.suffix == ".R" else [sys.executable, "-W", "ignore"]
        subprocess.run([*command, case], check=True)
