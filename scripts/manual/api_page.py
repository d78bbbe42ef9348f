"""The API reference, from the docstrings of the public names."""

import ast
import inspect
import sys
import textwrap
from dataclasses import is_dataclass

import s2strain

HEAD = """# API reference

Made from the docstrings by `scripts/docs`.

**Public,** and kept in every later release: the names on this page, which are `s2strain.__all__`; the modules
`s2strain.trainer`, `s2strain.arguments`, `s2strain.state` and `s2strain.metrics`; a callback's `on_samples`; and every
option, config key, command, log key and file in this manual. All other modules are private and may move. What a class
inherits from transformers is in that library's reference.

In the signatures, `Rows` is any data set, indexed or streamed, and `Row` a dict from one; `Inputs` a collated batch;
`Options` keyword arguments; `LogLine` a dict of metrics; `Reference` a string, a list of them, or `None`;
`TextProcessor` a tokenizer or a processor; and `Input` one input of [`Predictor`](#predictor).
"""
SECTIONS = ("Args", "Attributes", "Raises", "Returns")


def signature(function, name):
    """As the source spells it, which does not change with the installed libraries."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    returns = "" if function.__name__ == "__init__" else f" -> {ast.unparse(node.returns)}"
    text = textwrap.fill(
        f"{name}({ast.unparse(node.args)}){returns}".replace(": ", ":\0"), 110, subsequent_indent="    "
    )
    return f"```text\n{text.replace(chr(0), ' ')}\n```"


def prose(owner):
    if not owner.__doc__:
        sys.exit(f"{owner.__qualname__} is public and has no docstring.")
    lines, in_section = [], False
    for line in inspect.cleandoc(owner.__doc__).replace("``", "`").splitlines():
        if line.removesuffix(":") in SECTIONS:
            lines += [f"*{line}*", ""]
            in_section = True
        elif in_section and line.startswith(" " * 8):
            lines.append(f"  {line.strip()}")
        elif in_section and line.startswith(" " * 4):
            names, _, text = line.strip().partition(": ")
            lines.append(f"- `{names}`: {text}")
        else:
            lines.append(line)
    return "\n".join(lines)


def describe(name):
    value = getattr(s2strain, name)
    if inspect.isfunction(value):
        return [f"## {name}", signature(value, name), prose(value)]
    own_init = "__init__" in vars(value) and not is_dataclass(value)
    parts = [f"## {name}", *([signature(value.__init__, name)] if own_init else []), prose(value)]
    if value is s2strain.Seq2SeqTrainingArguments:
        parts.append("[Keys](keys.md#added-training-arguments) lists the options.")
    for member, found in vars(value).items():
        function = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
        if inspect.isfunction(function) and function.__doc__ and (member == "__call__" or not member.startswith("_")):
            shown = [] if isinstance(found, property) else [signature(function, member)]
            parts += [f"### {name}.{member}", *shown, prose(function)]
    return parts


def page():
    return "\n\n".join([HEAD.rstrip(), *(part for name in s2strain.__all__ for part in describe(name))]) + "\n"
