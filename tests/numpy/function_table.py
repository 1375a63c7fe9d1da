"""Prints docs/numpy-functions.md, which says which of NumPy's functions run on a worker."""

import textwrap

import numpy as np

from teletensor._numpy.adapting import ours_for

_WITH_HOOKS = np.ufunc, type(np.median)


def _taking_arrays(module):
    """The functions that a tensor can answer for, by name."""
    found = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
    return {name: each for name, each in found.items() if isinstance(each, _WITH_HOOKS)}


def groups():
    functions = _taking_arrays(np)
    return {
        "ufuncs": {name: each for name, each in functions.items() if isinstance(each, np.ufunc)},
        "other functions": {
            name: x for name, x in functions.items() if not isinstance(x, np.ufunc)
        },
        "`np.linalg`": _taking_arrays(np.linalg),
        "`np.fft`": _taking_arrays(np.fft),
        "`np.lib.stride_tricks`": _taking_arrays(np.lib.stride_tricks),
    }


def page():
    introduction = (
        f"These are the functions of NumPy {np.__version__} that take an array. With "
        '`numpy="remote"` or `"strict"`, those in the last column run on the worker, and are in '
        "`tt`. [NumPy and xarray](numpy.md) has the limits. `make generate` writes this page."
    )
    lines = ["# NumPy's functions on a worker", "", textwrap.fill(introduction, 100), ""]
    lines += ["| group | remote | these fetch | these are remote |", "|---|---|---|---|"]
    for title, functions in groups().items():
        remote = [name for name, each in functions.items() if ours_for(each)]
        cells = (
            " ".join(f"`{x}`" for x in its) for its in (sorted(functions.keys() - remote), remote)
        )
        lines.append(f"| {title} | {len(remote)} of {len(functions)} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
