"""Runs the benchmark. A whole run on a CPU rewrites the figures in the README and the manual."""

import argparse
import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import report
from benchmarks.timing import machine_rates, measure

ROOT = Path(__file__).resolve().parents[1]
PARTS = [*report.SIZES, "costs"]


def describe_machine():
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    processor = re.search(r"model name\s*: (.*)", info)
    hardware = f"{os.cpu_count()} cores of {processor[1] if processor else platform.processor()}"
    hardware += " with AVX-512" * ("avx512f" in info)
    if jax.default_backend() != "cpu":
        hardware = f"{jax.devices()[0].device_kind} beside {hardware}"
    packages = ("jax", "flax", "equinox", "torch", "tensorflow", "onnxruntime")
    return f"Measured on {hardware}, with {', '.join(f'{p} {version(p)}' for p in packages)}."


def rows_of(family):
    # Imported late, so that a run of the ops alone does not wait for TensorFlow.
    if family == "models":
        from benchmarks import models

        return models.rows()
    from benchmarks import ops

    return ops.FAMILIES[family]()


def save(results):
    (ROOT / "out").mkdir(exist_ok=True)
    (ROOT / "out" / "benchmark.json").write_text(json.dumps(results, indent=1))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {PARTS}; all by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")
    # JAX, PyTorch and TensorFlow have to share a GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

    results = {"machine": describe_machine(), "rates": machine_rates(), "families": {}, "costs": []}
    for family in (part for part in parts if part != "costs"):
        lines = [measure(row, mode) for row in rows_of(family) for mode in row.modes]
        results["families"][family] = lines
        print(report.family_table(family, lines, results["rates"]), end="\n\n", flush=True)
        results["rates"] = {k: max(v, results["rates"][k]) for k, v in machine_rates().items()}
        save(results)
    if "costs" in parts:
        from benchmarks.costs import all_costs

        for cost in all_costs():
            print(*cost, sep=": ", flush=True)
            results["costs"].append(cost)
    texts = report.sections(results)
    print(texts["summary"], texts["machine"], sep="\n\n")
    save(results)
    if parts == PARTS and jax.default_backend() == "cpu":
        report.fill(ROOT / "README.md", texts)
        report.fill(ROOT / "docs" / "performance.md", texts)
        report.chart(results, ROOT / "docs" / "performance.png")
    elif results["families"]:
        report.chart(results, ROOT / "out" / "benchmark.png")


main()
