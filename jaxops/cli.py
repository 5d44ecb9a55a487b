"""The `jaxops` command."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxops.formats._files import staged
from jaxops.formats._load import load, read_source
from jaxops.graph._picture import printable, to_dot
from jaxops.graph._summary import summarise
from jaxops.graph.ir._limits import Limits

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and gives its exit status."""
    arguments = _parser().parse_args(argv)
    limits = Limits(*(getattr(arguments, field.name) for field in dataclasses.fields(Limits)))
    try:
        with jax.enable_x64() if arguments.x64 else contextlib.nullcontext():
            arguments.command(arguments, limits)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"jaxops: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", type=Path, help="a TensorFlow, ONNX or SameDiff model")
    shared.add_argument("--outputs", nargs="+", metavar="NAME", help="the tensors to compute")
    shared.add_argument("--cut", nargs="+", metavar="NAME", help="inner tensors to make inputs")
    shared.add_argument("--signature", help="a SavedModel's signature")
    shared.add_argument("--x64", action="store_true", help="compute 64-bit tensors in 64 bits")
    for name, default in dataclasses.asdict(Limits()).items():
        flag = "--" + name.replace("_", "-")
        shared.add_argument(flag, type=int, default=default, metavar="N", help=f"default {default}")

    parser = argparse.ArgumentParser(prog="jaxops", description="Inspect or run a model file.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = commands.add_parser("inspect", parents=[shared], help="show what a model holds")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    inspect.add_argument("--dot", type=Path, metavar="FILE", help="write a Graphviz picture")
    inspect.set_defaults(command=_inspect)
    run = commands.add_parser("run", parents=[shared], help="compute a model's outputs")
    run.add_argument(
        "inputs", nargs="*", help="NAME=FILE.npy, FILE.npz, or FILE.npy for a sole input"
    )
    run.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("outputs.npz"),
        metavar="FILE",
        help="an .npz file, or .npy for a sole output (default outputs.npz)",
    )
    run.add_argument("--seed", type=int, help="for a model that draws random numbers")
    run.add_argument("--max-steps", type=int, metavar="N", help="bound a loop that grows a list")
    run.set_defaults(command=_run)
    return parser


def _inspect(arguments: argparse.Namespace, limits: Limits) -> None:
    source = read_source(arguments.model, arguments.signature, (), limits)
    summary, graph = summarise(source, arguments.outputs, arguments.cut, limits)
    if arguments.dot:
        _spare(arguments.dot, [arguments.model])
        with staged(arguments.dot) as path:
            path.write_text(to_dot(graph), encoding="utf-8")
    print(json.dumps(summary, indent=2) if arguments.json else "\n".join(_report(summary)))


def _report(summary: Mapping[str, Any]) -> Iterator[str]:
    yield summary["format"]
    for key in ("inputs", "optional_inputs", "outputs", "weights", "state"):
        title, tensors = key.replace("_", " ").capitalize(), summary[key]
        if key in ("weights", "state"):
            title += f" ({sum(math.prod(t['shape']) for t in tensors.values()):,} values)"
        yield from _table(title, {name: _type(**tensor) for name, tensor in tensors.items()})
    loops = {
        loop["name"]: f"carries {loop['carried']}, {loop['nodes']} nodes"
        + (f", inside {loop['inside']}" if loop["inside"] else "")
        for loop in summary["loops"]
    }
    yield from _table("Loops", loops)
    yield from _table("Ops", {op: str(count) for op, count in summary["ops"].items()})
    unsupported = summary["unsupported"].items()
    yield from _table(
        "Unsupported ops", {op: f"{len(at)}, first at {at[0]}" for op, at in unsupported}
    )
    if summary["error"]:
        yield f"\nIt cannot be loaded. {printable(summary['error'])}"


def _type(shape: Sequence[int | None] | None, dtype: str | None) -> str:
    sizes = "..." if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{dtype or '?'}[{sizes}]"


def _table(title: str, rows: Mapping[str, str]) -> Iterator[str]:
    if rows:
        yield f"\n{title}"
        width = min(60, max(len(printable(name)) for name in rows))
        yield from (
            f"  {printable(name):<{width}}  {printable(text)}" for name, text in rows.items()
        )


def _run(arguments: argparse.Namespace, limits: Limits) -> None:
    model = load(
        arguments.model,
        outputs=arguments.outputs,
        inputs=arguments.cut,
        signature=arguments.signature,
        max_steps=arguments.max_steps,
        limits=limits,
    )
    inputs = {}
    for given in arguments.inputs:
        name, _, path = ("", "", given) if Path(given).exists() else given.partition("=")
        _spare(arguments.output, [Path(path or given)])
        arrays = _read_arrays(Path(path or given))
        if isinstance(arrays, np.ndarray):
            if not name and len(model.inputs) != 1:
                raise ValueError(f"Say which of {list(model.inputs)} it is, as NAME={given}.")
            arrays = {name or next(iter(model.inputs)): arrays}
        inputs |= arrays
    _spare(arguments.output, [arguments.model])
    key = None if arguments.seed is None else jax.random.key(arguments.seed)
    outputs = dict(_plain_arrays(model(inputs, key=key)))
    _write_arrays(arguments.output, outputs)
    types = {name: _type(array.shape, str(array.dtype)) for name, array in outputs.items()}
    print("\n".join(_table(f"Wrote {arguments.output}", types)).lstrip())


def _spare(output: Path, sources: Iterable[Path]) -> None:
    if output.exists() and any(path.exists() and path.samefile(output) for path in sources):
        raise ValueError(f"Writing {str(output)!r} would replace a file that is being read.")


def _read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{str(path)!r} is not an .npy or .npz file of plain arrays.") from None


def _plain_arrays(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """The outputs in dtypes that NumPy's files hold, and a list as one array for each element."""
    for name, value in outputs.items():
        if isinstance(value, list):
            yield from _plain_arrays({f"{name}/{k}": item for k, item in enumerate(value)})
        elif value is not None:
            dtype = {"V": np.float32, "O": np.bytes_}.get(value.dtype.kind, value.dtype)
            yield name, np.asarray(value).astype(dtype)


def _write_arrays(target: Path, arrays: Mapping[str, np.ndarray]) -> None:
    sole = target.suffix.lower() == ".npy"
    if sole and len(arrays) != 1:
        raise ValueError(f"An .npy file holds one array, but the outputs are {list(arrays)}.")
    with staged(target) as path, path.open("wb") as file:
        if sole:
            np.save(file, next(iter(arrays.values())))
            return
        # np.savez would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
