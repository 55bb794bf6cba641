"""The public API as docs/api.md and numpy-functions.md. After adding to it: python
tests/support/public.py"""

import ast
import importlib.util
import inspect
import re
import textwrap
from pathlib import Path

import numpy as np
import typer.main

import dunnage as dn
import dunnage.numpy
from dunnage.cli.app import app
from dunnage.expressions import REDUCTIONS, has_operation
from dunnage.numpy.namespace import table
from dunnage.numpy.namespace.rare_ufuncs import BY_CUPY, FROM_REAL_FUNCTIONS

PAGE = Path(__file__).parents[2] / "docs/api.md"
MODULES = [dn, dn.types, dn.mpi, dn.fec, dn.udp, dn.nbody, dn.nbody.math]
FRAMEWORKS = ["torch", "jax"]
UNMADE = ("Datatype", "Request", "PairFunction", "NearFunction", "Profile")
DESCRIBED = ("__call__", "__getitem__", "__setitem__")
SPECIAL = ("__len__", "__enter__", "__array__", "__dlpack__")
INTRODUCTION = """# API reference

These names, arguments and flags are the public API, and keep working in later releases. Anything
else that can be imported is private. The other pages say how they work together. This one is made
from the docstrings, whose examples have `numpy` as `np` and `dunnage` as `dn`.
"""
FUNCTIONS_PAGE = PAGE.with_name("numpy-functions.md")
FUNCTIONS_TEXT = """# NumPy's functions

Every public name of NumPy works in [`dunnage.numpy`](numpy.md). This page says how each runs on
large arrays. It is made from the table that the code itself uses. Methods run as the functions of
the same names do. For split arrays, see [what moves](split.md#what-moves).

## Views

These move no values, unless NumPy's would copy. Nor do slices.

{views}

## Fused

These become part of a kernel, with the statements around them. So do the operators, `out=` and
`where=`, assignments to slices, assigning a number through a mask, `mgrid`, `ogrid`, and the
product of two long vectors.

{fused}

Ufuncs, for booleans, integers and floats:

{real}

Ufuncs, for complex numbers:

{complex}

The `reduce` of these ufuncs, and for complex numbers that of `add`:

{reductions}

## Delegated

These run between kernels, where the array lies: in NumPy on the host, and in CuPy on a GPU. So do
`@`, `vecdot`, masks, index arrays and `ufunc.at`. Without CuPy, or with an argument that it lacks,
they gather. On the host, FFTs of several axes and these ufuncs use every core. `save` and printing
copy only a slab or the corners at a time.

{delegated}

Ufuncs, for floats:

{rare_real}

Ufuncs, for complex numbers, and `power` for complex64. NumPy computes the elements that are 0 or
not finite. A power of complex128 other than the square gathers.

{rare_complex}

## Made on the host

NumPy makes these, and all random numbers, which are then copied to the device. Of a split array,
each rank makes its own block.

{made}

## Gathered

Any other function runs in NumPy. On the host it uses the array's own memory, so it costs what it
always did. From a GPU or other ranks, the array is copied to the script's host, and whatever
the function changes is copied back. For over 16 MiB, that gives one
`dunnage.GatherWarning` for the line.
"""


def definition(function):
    """From the source, which has aliases by their names. None for a method that Python wrote."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError):
        return None


def signature(thing):
    node = definition(thing.__init__ if inspect.isclass(thing) else thing)
    if node is None:
        given = inspect.signature(thing).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in given]))
    text = (
        re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
        .replace("=UNSET", "=False")
        .replace("=", " = ")
    )
    result = "" if inspect.isclass(thing) else f" -> {ast.unparse(node.returns)}"
    return f"({text}){result}"


def markdown(docstring):
    for part in filter(None, inspect.cleandoc(docstring or "").split("\n\n")):
        title, *rest = re.split(r"\n    (?! )", part)
        rest = [" ".join(line.split()) for line in rest]
        if title.startswith(">>>"):
            yield f"```pycon\n{part}\n```"
        elif title == "Args:":
            yield "\n".join(re.sub(r"(.*?):", r"- `\1`:", line, count=1) for line in rest)
        elif title == "Raises:":
            yield "\n".join(f"Raises {line}" for line in rest)
        else:
            yield " ".join(part.split())


def entry(level, name, thing, called=True):
    yield f"{'#' * level} `{name}`"
    if called:
        yield f"`{name.rpartition('.')[2]}{signature(thing)}`"
    yield from markdown(thing.__doc__)


def is_made_by_users(kind):
    return not issubclass(kind, Exception) and kind.__name__ not in UNMADE


def members(kind):
    fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", ())
    bases = [base for base in kind.__mro__[::-1] if base.__module__.startswith("dunnage")]
    return {
        name: getattr(kind, name)
        for base in bases
        for name in vars(base)
        if name not in fields and (name[0] != "_" or name in DESCRIBED + SPECIAL)
    }


def class_parts(name, kind):
    yield from entry(3, name, kind, is_made_by_users(kind) and signature(kind) != "()")
    attributes, methods = [], []
    for member, value in members(kind).items():
        if callable(value) and member not in SPECIAL:
            methods += entry(4, f"{name}.{member}", value)
        elif isinstance(value, property):
            attributes.append(f"- `{member}`: {' '.join(markdown(value.__doc__))}".rstrip(": "))
        else:
            attributes.append(f"- `{member}`")
    yield from ["Members:", "\n".join(attributes)] * bool(attributes) + methods


def module_text(module):
    parts, constants = [], []
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.isclass(value):
            parts += class_parts(name, value)
        elif callable(value):
            parts += entry(3, name, value)
        elif not inspect.ismodule(value):
            constants.append(f"`{name}`")
    return "\n\n".join(parts + ["### Constants", ", ".join(constants)] * bool(constants)) + "\n"


def functions(modules):
    """Each public function, constructor and method, with its name."""
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                if is_made_by_users(value):
                    yield name, value
                for member, method in members(value).items():
                    if callable(method) and member not in SPECIAL:
                        yield f"{name}.{member}", method
            elif callable(value):
                yield name, value


def framework_section(name):
    """Without the framework, the page's own text stays."""
    if importlib.util.find_spec(name) is None:
        return PAGE.read_text().split(f"## dunnage.{name}\n\n")[1].split("\n## ")[0]
    return module_text(importlib.import_module(f"dunnage.{name}"))


def numpy_section():
    names = [name for name in dunnage.numpy.__all__ if name not in np.__all__]
    parts = ["It has all of NumPy's names too: see [NumPy's functions](numpy-functions.md)."]
    parts += entry(3, "ndarray", dunnage.numpy.ndarray, False)
    for name in names:
        parts += entry(3, name, getattr(dunnage.numpy, name))
    return "\n\n".join(parts) + "\n"


def functions_page():
    def listed(*groups):
        names = sorted({name for group in groups for name in group})
        return textwrap.fill(", ".join(f"`{name}`" for name in names), 150)

    ufuncs = {f.__name__: f for f in vars(np).values() if type(f) is np.ufunc and f.nout == 1}
    real, complex_ = (
        {n for n in ufuncs if any(has_operation(n, k) for k in kinds)} for kinds in ("biuf", "c")
    )
    by_cupy = {kind: [f.__name__ for f in own] for kind, own in BY_CUPY.items()}
    groups = {
        "views": (table.VIEWS.split(), table.OWN["view"]),
        "fused": (table.FUSED.split(), table.GROWING.split(), table.OWN["fused"]),
        "delegated": (
            table.DELEGATED.split(),
            table.THROUGH_DELEGATED.split(),
            table.OWN["delegated"],
        ),
        "made": (table.MADE_ON_HOST.split(),),
        "real": (real, ["divmod"]),
        "complex": (complex_,),
        "reductions": (REDUCTIONS,),
        "rare_real": (by_cupy["f"],),
        "rare_complex": (by_cupy["c"], [f.__name__ for f in FROM_REAL_FUNCTIONS]),
    }
    return FUNCTIONS_TEXT.format(**{name: listed(*each) for name, each in groups.items()})


def page():
    parts = [INTRODUCTION]
    for module in MODULES:
        parts += [f"## {module.__name__}\n", module_text(module)]
    parts += ["## dunnage.numpy\n", numpy_section()]
    for name in FRAMEWORKS:
        parts += [f"## dunnage.{name}\n", framework_section(name)]
    parts += ["## dunnage.typing\n", dn.typing.__doc__]
    parts.append("## Commands\n")
    for name, command in typer.main.get_command(app).commands.items():
        flags = [
            flag for p in command.params for flag in p.opts + p.secondary_opts if flag[0] == "-"
        ]
        parts.append(
            f"- `dunnage {name}`" + ": " * bool(flags) + ", ".join(f"`{f}`" for f in flags)
        )
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    FUNCTIONS_PAGE.write_text(functions_page())
