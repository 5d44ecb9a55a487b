"""The conformance corpus, which is read in place from `../shared/corpus`."""

import json
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

ROOT = Path(__file__).resolve().parents[2] / "shared" / "corpus"


@dataclass(frozen=True)
class Case:
    folder: Path
    name: str

    @cached_property
    def meta(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def tags(self):
        return self.meta.get("tags", [])

    @property
    def path(self):
        return next(p for p in sorted(self.folder.iterdir()) if "model" in p.name)

    def arrays(self, prefix, names):
        with np.load(self.folder / "io.npz") as stored:
            arrays = {name: stored[f"{prefix}{k}"] for k, name in enumerate(names)}
        return {n: a.view(jnp.bfloat16) if a.dtype.kind == "V" else a for n, a in arrays.items()}

    @property
    def inputs(self):
        return self.arrays("in", self.meta["inputs"])

    @property
    def outputs(self):
        return self.arrays("out", self.meta["outputs"])

    def mode(self):
        """The context to load and run the case in."""
        return jax.enable_x64("x64" in self.tags)

    def load(self, path=None):
        with self.mode(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model holds float64")
            return jaxops.load(path or self.path, outputs=self.meta["outputs"])

    def compare(self, actual, expected):
        assert set(actual) == set(expected)
        for name, wanted in expected.items():
            got = np.asarray(actual[name])
            assert got.shape == wanted.shape, name
            assert got.dtype == jax.dtypes.canonicalize_dtype(wanted.dtype), name
            if jnp.issubdtype(wanted.dtype, jnp.inexact):
                wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
                tolerances = {key: self.meta[key] for key in ("rtol", "atol")}
                np.testing.assert_allclose(
                    got.astype(wide), wanted.astype(wide), **tolerances, err_msg=name
                )
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=name)


def cases(group, keep=lambda case: True, failures=None):
    """The group's cases as pytest parameters. `failures` maps a name to an error and a reason."""
    if not ROOT.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"no corpus at {ROOT}"))]
    folders = sorted(path.parent for path in (ROOT / group).rglob("case.json"))
    found = [Case(folder, folder.relative_to(ROOT / group).as_posix()) for folder in folders]
    marks = {
        name: pytest.mark.xfail(raises=error, reason=reason)
        for name, (error, reason) in (failures or {}).items()
    }
    return [pytest.param(c, id=c.name, marks=marks.get(c.name, ())) for c in found if keep(c)]


def check(case, model=None, jit=None):
    """Checks the outputs and gradients: under `jit` with all traced, unless shapes are dynamic."""
    model = model or case.load()
    compiled = (
        jax.jit if (jit if jit is not None else "dynamic-shape" not in case.tags) else lambda f: f
    )
    with case.mode():
        inputs = case.inputs
        case.compare(compiled(model.apply)(model.params, inputs), case.outputs)
        if "gradients" not in case.meta:
            return
        of, wrt = case.meta["gradients"]["of"], case.meta["gradients"]["wrt"]

        def total(moving, params, inputs):
            params = params | {name: moving[name] for name in wrt if name not in inputs}
            inputs = inputs | {name: moving[name] for name in wrt if name in inputs}
            return model.apply(params, inputs)[of].sum()

        moving = {name: (inputs if name in inputs else model.params)[name] for name in wrt}
        case.compare(
            compiled(jax.grad(total))(moving, model.params, inputs), case.arrays("grad", wrt)
        )
