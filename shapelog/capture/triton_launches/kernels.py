"""What can be told of a Triton kernel without compiling it."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Any

_PRODUCT = re.compile(r"^(async_)?dot(_scaled|_fma)?$|(^|_)(w?mma|mfma)($|_)")


def is_interpreted(kernel: Any) -> bool:
    """Whether Triton's interpreter or a replay's runs it, in place of a GPU."""
    return type(kernel).__name__ == "InterpretedFunction" or hasattr(kernel, "is_taken_over")


def triton_dtype_name(value: Any) -> str | None:
    language = sys.modules.get("triton.language")
    return value.name if language and isinstance(value, language.dtype) else None


def find_kernels(name: str) -> list[Any]:
    """Those of this name in any imported module, without their autotuners and heuristics."""
    jit = sys.modules.get("triton.runtime.jit")
    found = {}
    for module in list(sys.modules.values()) if jit else ():
        for kernel in list(getattr(module, "__dict__", {}).values()):
            while jit.KernelInterface in type(kernel).__mro__:  # type: ignore[union-attr]
                if inspect.isfunction(kernel.fn) and kernel.fn.__name__ == name:
                    found[kernel.fn] = kernel
                kernel = kernel.fn
    return list(found.values())


@functools.cache
def written_parameters(function: Callable) -> tuple[str, ...]:
    """Those from which a store's address may be computed, or that are handed to another kernel."""
    tree = _tree(function)
    reached: set[str] = set()
    assignments = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            assignments += [(_names(target), _names(node.value)) for target in node.targets]
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value is not None:
            assignments.append((_names(node.target), _names(node.value)))
        elif isinstance(node, ast.Call):
            reached.update(*map(_names, _written_operands(node, function.__globals__)))
    while more := {n for to, names in assignments if to & reached for n in names} - reached:
        reached |= more
    return tuple(name for name in inspect.signature(function).parameters if name in reached)


def _written_operands(call: ast.Call, scope: dict[str, Any]) -> list[ast.expr]:
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    path = ast.unparse(call.func).split(".")
    if path[-1].startswith(("store", "atomic_", "scatter")):
        return [call.func, *operands[:1]]  # a descriptor stores through a method
    return operands if _users_helper(path, scope) or path[-1] == "inline_asm_elementwise" else []


@functools.cache
def multiplies_matrices(function: Callable) -> bool:
    """Whether it or a helper does. Such a kernel's time does not follow from its traffic."""
    waiting, seen = [function], {function}
    while waiting:
        caller = waiting.pop()
        scope = caller.__globals__ | dict(inspect.getclosurevars(caller).nonlocals)
        for node in ast.walk(_tree(caller)):
            if isinstance(node, ast.For | ast.While) and any(map(_is_outer, ast.walk(node))):
                return True
            if isinstance(node, ast.Name | ast.Attribute):
                path = ast.unparse(node).split(".")
                if _PRODUCT.search(path[-1]):
                    return True
                if (helper := _users_helper(path, scope)) and helper not in seen:
                    seen.add(helper)
                    waiting.append(helper)
    return False


def _is_outer(node: ast.AST) -> bool:
    """Whether it is a product such as `a[:, None] * b[None, :]`."""
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
    return is_product and sum(isinstance(n, ast.Subscript) for n in ast.iter_child_nodes(node)) == 2


def _tree(function: Callable) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _users_helper(path: list[str], scope: dict[str, Any]) -> Callable | None:
    """The Triton function that a dotted name stands for, unless it is one of Triton's own."""
    named = functools.reduce(lambda o, n: getattr(o, n, None), path[1:], scope.get(path[0]))
    helper = getattr(named, "fn", None)
    is_users = inspect.isfunction(helper) and not helper.__module__.startswith("triton.")
    return helper if is_users else None


def _names(node: ast.AST) -> set[str]:
    """The variables in an expression. What a load gives is data, and no longer an address."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("load"):
        return set()
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Attribute) and node.attr == "dtype":
        return set()
    return set().union(*map(_names, ast.iter_child_nodes(node)))
