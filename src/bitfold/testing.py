"""Assertions for your own tests, about what a function is traced, lowered and compiled to."""

import contextlib
import io
import re
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filecheck.matcher import Matcher
from filecheck.options import Options
from jax.typing import DTypeLike

from bitfold.audit import KINDS, Audit, audit
from bitfold.errors import InputError
from bitfold.transform.pytrees.trees import as_pytree, flatten

__all__ = ["assert_clean", "assert_lowering", "assert_operands", "lowering"]


def assert_clean(
    f: Callable[..., Any], /, *args: Any, allow: Collection[str] = (), **kwargs: Any
) -> Audit:
    """Fails if `bitfold.audit` has findings for this call, other than of the kinds to `allow`."""
    __tracebackhide__ = True
    allow = [allow] if isinstance(allow, str) else allow
    if unknown := set(allow).difference(KINDS):
        raise InputError(f"No finding is of the kind {min(unknown)!r}. Use {', '.join(KINDS)}.")
    result = audit(f, *args, **kwargs)
    if findings := [finding for finding in result.findings if finding.kind not in allow]:
        raise AssertionError("\n".join(["The audit has findings:", *map(str, findings)]))
    return result


def assert_operands(
    f: Callable[..., Any], /, *args: Any, types: DTypeLike | Collection[DTypeLike], **kwargs: Any
) -> Audit:
    """Fails unless the call has matmuls or convolutions, and all their operands have these types.

    A type is a dtype, or the name of a dtype or a format, such as "bfloat16" or "int4".
    """
    __tracebackhide__ = True
    given: Any = types if isinstance(types, Collection) and not isinstance(types, str) else [types]
    allowed = {kind if isinstance(kind, str) else np.dtype(kind).name for kind in given}
    result = audit(f, *args, **kwargs)
    if not result.products:
        raise AssertionError("The function has no matmul or convolution.")
    if others := [p for p in dict.fromkeys(result.products) if not allowed.issuperset(p.operands)]:
        heading = f"Some operands are not {' or '.join(sorted(allowed))}:"
        raise AssertionError("\n".join([heading, *map(str, others)]))
    return result


def lowering(f: Callable[..., Any], /, *args: Any) -> str:
    """Returns the StableHLO of `f(*args)`, without running it.

    The first line is a label such as `TEST: add bfloat16[2,3] float32[]`: the function's name and
    the types of its array arguments. Arguments are read as by `bitfold.audit`.
    """
    skeleton, arrays, _ = flatten((as_pytree(f), args))

    def call(*arrays: Any) -> list[Any]:
        function, args = skeleton.build(arrays)
        return flatten(function(*args)).arrays

    named = f
    while not hasattr(named, "__name__") and hasattr(named, "func"):  # A partial.
        named = named.func
    label = ["TEST:", getattr(named, "__name__", type(named).__name__)]
    label += [f"{x.dtype.name}[{','.join(map(str, x.shape))}]" for x in flatten(args).arrays]
    return f"{' '.join(label)}\n{jax.jit(call, keep_unused=True).lower(*arrays).as_text()}"


def assert_lowering(f: Callable[..., Any], /, *args: Any, checks: str) -> None:
    """Fails unless `lowering(f, *args)` matches `checks`, which are in FileCheck's language.

    `CHECK: text` must come after the last match, `CHECK-SAME:` on its line and `CHECK-NEXT:` on the
    next. Neighbouring `CHECK-DAG:`s come in any order, and `CHECK-NOT:` must not come between the
    matches around it. `CHECK-LABEL:`, `CHECK-COUNT-n:` and `{{regular expressions}}` work too.
    """
    __tracebackhide__ = True
    known = r"CHECK(-(SAME|NEXT|DAG|NOT|LABEL|EMPTY|COUNT-\d+))?(\{LITERAL\})?:"
    directives = re.findall(r"^\W*(CHECK[^\s:]*:?)", checks, re.MULTILINE)
    if not directives or not all(re.fullmatch(known, directive) for directive in directives):
        # FileCheck would take a misspelt one for a comment, and pass.
        raise InputError(
            "checks needs lines such as 'CHECK: stablehlo.add', with known directives."
        )
    text, log = lowering(f, *args), io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(log):
        Path(folder, "checks").write_text(checks, "utf-8")
        Path(folder, "lowering").write_text(text, "utf-8")
        options = Options(str(Path(folder, "checks")), str(Path(folder, "lowering")))
        failed = Matcher.from_opts(options).run()
    if failed:
        raise AssertionError(f"{log.getvalue().replace(folder + '/', '')}\n{text}")
