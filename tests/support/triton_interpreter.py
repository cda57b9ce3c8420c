"""Speeds up Triton's interpreter, which runs our GPU kernels and vLLM's own on a CPU. It computes nothing differently.

The interpreter swaps the functions of `triton.language` for its own before each launch. It searches the modules for
them each time, and again for every call of one jitted function from another, which takes most of its time.
"""

import inspect
from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter

_patch_lang = interpreter._patch_lang
#: The modules whose jitted functions have been prepared for in the running launch.
_prepared = set()


def speed_up():
    interpreter._patch_builtin = _patch_known_builtins
    interpreter._patch_lang = _patch_once_in_a_launch
    # It also works out whether each integer operation overflows, but reads the answer only when it debugs.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


@cache
def _builtins(owner):
    return inspect.getmembers(owner, tl.core.is_builtin)


def _patch_known_builtins(owner, builder, scope):
    for name, member in _builtins(owner):
        if getattr(owner, name) is member:
            interpreter._patch_attr(owner, name, member, builder, scope)


def _patch_once_in_a_launch(function):
    """Only a launch keeps what this returns, and it restores the language with it as it ends."""
    if function.__module__ in _prepared:
        return None
    _prepared.add(function.__module__)
    scope = _patch_lang(function)
    restore = scope.restore

    def end_launch():
        _prepared.clear()
        restore()

    scope.restore = end_launch
    return scope
