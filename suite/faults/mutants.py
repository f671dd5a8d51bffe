"""Mechanical mutants: one small change each, at any place in the kernels and their planners."""

import ast
import hashlib
import re
from collections import Counter

from suite.faults.fault import PACKAGE, Fault, catalogues

_NEIGHBOURS = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.Add: ast.Sub}
_NEIGHBOURS |= {other: one for one, other in _NEIGHBOURS.items()}
_OPPOSITES = {"min": "max", "max": "min", "tl.minimum": "tl.maximum", "tl.maximum": "tl.minimum"}
_MASK_PLACE = {"tl.load": 1, "tl.store": 2}
_STRIDE = re.compile(r"stride(_\w+)?|(?!first_|offs_|mask_)\w+_(stride|token|head|row|column|page)")


def _changes(node):
    """Each (kind, node to replace, its new text) that this node offers."""
    match node:
        case ast.Compare(left, [operator], rights) if type(operator) in _NEIGHBOURS:
            yield "comparison", node, ast.Compare(left, [_NEIGHBOURS[type(operator)]()], rights)
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            yield "sign", node, ast.BinOp(left, _NEIGHBOURS[type(operator)](), right)
        case ast.BinOp(left, ast.BitAnd(), right):
            kept = [left] if isinstance(right, ast.Constant) else [left, right]
            yield from (("mask", node, side) for side in kept)
        case ast.BinOp(left, ast.Mult(), ast.Name(name)) if _STRIDE.fullmatch(name):
            yield "stride", node, left
        case ast.Constant(value) if type(value) is int:
            yield "constant", node, ast.Constant(value + 1)
        case ast.Call(ast.Attribute(value, "to"), [ast.Attribute(attr="int64" | "float32")], []):
            yield "widening", node, value
        case ast.Call(function, arguments, keywords):
            name = ast.unparse(function)
            if name in _OPPOSITES:
                yield "extreme", node, ast.Call(ast.Name(_OPPOSITES[name]), arguments, keywords)
            elif name in _MASK_PLACE:
                masks = [x.value for x in keywords if x.arg == "mask"]
                for mask in masks + arguments[_MASK_PLACE[name] :][:1]:
                    everywhere = ast.BinOp(mask, ast.BitOr(), ast.UnaryOp(ast.Invert(), mask))
                    yield "mask", mask, everywhere


def _walk(node):
    """Leaves out what no result depends on: checks of arguments, and the filling of masked lanes.

    Also the numbers that make a tile's shape, since a change to one seldom compiles.
    """
    match node:
        case ast.keyword("other"):
            return
        case ast.Call(function) if re.match(
            r"require|tl\.(arange|program_id)", ast.unparse(function)
        ):
            return
    yield node
    for child in [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node):
        yield from _walk(child)


def _mutants_of(file):
    text, seen = (PACKAGE / file).read_text(), Counter()
    lines = text.splitlines(keepends=True)
    functions = [x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef)]
    for function in (x for x in functions if not x.name.startswith("_check")):
        nodes = (node for statement in function.body for node in _walk(statement))
        for kind, old, new in (change for node in nodes for change in _changes(node)):
            before = "".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
            after = "".join(lines[old.end_lineno - 1 :])[old.end_col_offset :]
            line, where = lines[old.lineno - 1], slice(old.col_offset, old.end_col_offset)
            shown = ast.unparse(old)
            if kind == "constant":  # a number alone says too little
                around = line[: where.start].lstrip()[-24:], line[where.stop :].rstrip()[:12]
                shown = f"{around[0]}<{shown}>{around[1]}"
            change = "no mask" if kind == "mask" and "~" in ast.unparse(new) else ast.unparse(new)
            name = f"{kind} in {function.name}: {shown} -> {change}"
            seen[name] += 1
            name += f" ({seen[name]})" * (seen[name] > 1)
            yield Fault(name=name, file=file, edits={text: f"{before}({ast.unparse(new)}){after}"})


def _is_interpreted(path):
    """The interpreter runs the portable twin of a kernel in Gluon."""
    return "@gluon.jit" not in path.read_text()


def mutants(seed):
    """All of them, in an order that a change to one function leaves alone for the others."""
    kernels = sorted((PACKAGE / "kernels").glob("*/*_kernel.py"))
    files = [path.relative_to(PACKAGE).as_posix() for path in kernels if _is_interpreted(path)]
    files += [planner for catalogue in catalogues().values() for planner in catalogue.planners]
    return sorted(
        (mutant for file in files for mutant in _mutants_of(file)),
        key=lambda mutant: hashlib.sha256(f"{seed} {mutant.file} {mutant.name}".encode()).digest(),
    )
