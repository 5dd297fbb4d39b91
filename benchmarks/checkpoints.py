"""What checkpoints cost a job with few blocks, and how much a rerun reads after a kill halfway.

python -m benchmarks.checkpoints FOLDER    # which needs room for 3 GB
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

import numpy as np
import psutil
import zarr

from benchmarks.rows import HEADER, Row

YEARS, YEAR = 32, (365, 180, 180)
LEAST_SECONDS = 3  # a shorter job is not expected to gain from checkpoints
JOBS = {
    "Compressed, --axis all, k = 100": "years/ --axis all -k 100",
    "Compressed, along time, k = 10": "years/ --axis 0 -k 10",
    "Raw, --axis all, k = 10^6": "x.npy --axis all -k 1000000",
}
COMMAND = """
from dtopk.cli import main
from dtopk.jobs import progress
progress._MOST_BANDS_PER_THREAD *= {keeps}
main()
"""


def command(job, *flags, keeps=True):
    words = "run", *job.split(), "-o", "o.zarr", "--device", "cpu", "--json", "--quiet", *flags
    return sys.executable, "-c", COMMAND.format(keeps=keeps), *words


def run(*arguments, **named):
    """The summary of a job, with the CPU time of its process."""
    before = sum(os.times()[2:4])
    summary = json.loads(subprocess.check_output(command(*arguments, **named)))
    return summary | {"cpu": sum(os.times()[2:4]) - before}


def measure(name, job):
    rounds = [[run(job, "--overwrite", keeps=keeps) for keeps in (True, False)] for _ in range(3)]
    for clock, unit in ("seconds", "s"), ("cpu", "s of CPU"):
        ours, plain = (min(s[clock] for s in own) for own in zip(*rounds, strict=True))
        figures = f"{ours:.2f} and {plain:.2f} {unit}"
        yield Row(f"{name}: with checkpoints", figures, ours / plain, at_most=1.1)
    if rounds[0][0]["seconds"] < LEAST_SECONDS:
        return
    halfway = (ours + run(job)["cpu"]) / 2  # a job with nothing to do shows what the start takes
    with psutil.Popen(command(job, "--overwrite")) as process:
        while sum(process.cpu_times()[:2]) < halfway:
            time.sleep(0.01)
        process.kill()
    rerun = run(job)
    figures = f"{rerun['read_bytes'] >> 20} of {rerun['input_bytes'] >> 20} MiB"
    share = rerun["read_bytes"] / rerun["input_bytes"]
    yield Row(f"{name}: read after a kill halfway", figures, share, at_most=0.75)


def write_inputs():
    random = np.random.default_rng(0)
    x = np.lib.format.open_memmap("x.npy", "w+", np.float32, (YEARS, *YEAR))
    for number, year in enumerate(x):
        year[...] = random.standard_normal(YEAR, np.float32).round(2)
        options = {"chunks": (73, *YEAR[1:]), "compressors": zarr.codecs.GzipCodec(level=1)}
        zarr.create_array(f"years/{number}.zarr", data=np.asarray(year), **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder, chdir(folder):
        write_inputs()
        print(HEADER, *(row for job in JOBS.items() for row in measure(*job)), sep="\n")
