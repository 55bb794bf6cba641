"""The public API as the page docs/api.md. After adding to it: python tests/public.py"""

import importlib.util
import inspect
from pathlib import Path

import typer.main

import dunnage as dn
from dunnage.cli.app import app

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = [dn, dn.types, dn.mpi, dn.fec, dn.udp, dn.nbody, dn.nbody.math]
FRAMEWORKS = ["torch", "jax"]
UNMADE = ("Datatype", "Request", "PairFunction", "NearFunction")
SPECIAL = ("__len__", "__getitem__", "__setitem__", "__enter__", "__array__", "__dlpack__")
INTRODUCTION = """# API reference

These names, arguments and flags are the public API, and keep working in later releases. Anything
else that can be imported is private. The other pages say how they work together.
"""


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare)).replace("<class 'float'>", "float")


def entry(text, thing, indent=""):
    summary = " ".join((thing.__doc__ or "").split("\n\n")[0].split())
    return f"{indent}- `{text}`" + (f": {summary}" if summary else "")


def class_lines(name, kind):
    """A class that users do not make themselves is listed without arguments."""
    fields = getattr(kind, "_fields", None) or getattr(kind, "__dataclass_fields__", ())
    made = not issubclass(kind, Exception) and name not in UNMADE
    yield entry(name + (signature(kind).removeprefix("()") if made else ""), kind)
    bases = [base for base in kind.__mro__[::-1] if base.__module__.startswith("dunnage")]
    members = {member: value for base in bases for member, value in vars(base).items()}
    plain = [f"`{special}`" for special in SPECIAL if special in members]
    for member, value in members.items():
        if (member.startswith("_") and member != "__call__") or member in fields:
            continue
        if callable(getattr(kind, member)):
            yield entry(member + signature(getattr(kind, member)), getattr(kind, member), "  ")
        elif isinstance(value, property) and value.__doc__:
            yield entry(member, value, "  ")
        else:
            plain.append(f"`{member}`")
    if plain:
        yield f"  - {', '.join(sorted(plain))}"


def module_lines(module):
    constants = []
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from class_lines(name, value)
        elif callable(value):
            yield entry(name + signature(value), value)
        elif not inspect.ismodule(value):
            constants.append(f"`{name}`")
    if constants:
        yield f"- {', '.join(constants)}"


def framework_section(name):
    """Without the framework, the page's own text stays."""
    if importlib.util.find_spec(name) is None:
        return PAGE.read_text().split(f"## dunnage.{name}\n\n")[1].split("\n## ")[0]
    return "\n".join(module_lines(importlib.import_module(f"dunnage.{name}"))) + "\n"


def page():
    parts = [INTRODUCTION]
    for module in MODULES:
        parts += [f"## {module.__name__}\n", "\n".join(module_lines(module)) + "\n"]
    for name in FRAMEWORKS:
        parts += [f"## dunnage.{name}\n", framework_section(name)]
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
