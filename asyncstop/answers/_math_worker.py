"""The script that a child process runs: a line of JSON in, ``True`` or ``False`` out.

It imports nothing of asyncstop, and ends when its input closes.
"""

import faulthandler
import json
import re
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

_DIGITS = 2000


def _latex(text: str) -> str:
    # math-verify rounds decimals to six places, which would make all small numbers equal.
    text = re.sub(
        r"(\d*)\.(\d+)", lambda m: rf"{{\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}}}}", text
    )
    # It also takes R and r for one variable.
    text = re.sub(r"(?<![\\A-Za-z{])[A-Z](?![A-Za-z_(])", lambda m: f"{m[0]}_{{99}}", text)
    text = re.sub(r"\\[A-Z][a-z]+(?![A-Za-z_({])", lambda m: f"{m[0]}_{{99}}", text)
    text = re.sub(r"(?<![\\a-z])pi(?![a-z])", r"\\pi ", text)
    return rf"$\boxed{{{text}}}$"


@lru_cache(maxsize=1024)
def _parse(library: Any, text: str) -> Any:
    # Units are gone already, and math-verify would take the t of 4t for one.
    keep_units = import_module("latex2sympy2_extended").NormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    config = [library.LatexExtractionConfig(normalization_config=keep_units)]
    return library.parse(_latex(text), config, "no_fallback", "first_match", None)


def _judge(library: Any, expressions: list[str]) -> bool:
    first, *rest = (_parse(library, text) for text in expressions)
    if not rest:
        library.verify(first, library.parse("1", parsing_timeout=None), timeout_seconds=None)
        return bool(first)
    if _differ(first[0], rest[0][0]):  # First, since math-verify simplifies, which is slow.
        return False
    # In both directions, or the gold 0 would match any equation that ends in "= 0".
    return all(
        library.verify(gold, other, allow_set_relation_comp=True, timeout_seconds=None)
        for gold, other in [(first, rest[0]), (rest[0], first)]
    )


def _differ(first: Any, second: Any) -> bool:
    """Say whether the two differ in exact arithmetic. math-verify rounds, so it may miss that."""
    sympy = import_module("sympy")
    if isinstance(first, sympy.Equality) and isinstance(second, sympy.Equality):
        ratio = sympy.simplify((first.lhs - first.rhs) / (second.lhs - second.rhs))
        return bool(ratio.free_symbols)
    mine, theirs = _values(sympy, first), _values(sympy, second)
    return not all(
        any(_same_value(sympy, value, other) for other in others)
        for values, others in [(mine, theirs), (theirs, mine)]
        for value in values
    )


def _values(sympy: Any, parsed: Any) -> list[Any]:
    """Return the entries of a tuple, set or matrix, or the bounds of an interval or inequality."""
    if isinstance(parsed, sympy.MatrixBase):
        return list(parsed)
    if isinstance(parsed, sympy.Expr):
        return [] if parsed in (sympy.oo, -sympy.oo) else [parsed]
    parts = parsed.args
    if isinstance(parsed, sympy.Rel):
        parts = [part for part in parts if not part.is_Symbol]
    return [value for part in parts for value in _values(sympy, part)]


def _same_value(sympy: Any, first: Any, second: Any) -> bool:
    difference = (first - second).doit()
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 6 * index, 13) for index, symbol in enumerate(symbols)}
    try:
        return bool(difference.subs(point).evalf(20, maxn=_DIGITS, strict=True) == 0)
    except sympy.PrecisionExhausted:  # every digit cancelled
        return True


def main() -> None:
    """Answer requests until the input closes or one passes its time limit."""
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        library = import_module("math_verify")
        _judge(library, [r"\frac{x^2}{\sqrt{2}}", "x+1"])  # lazy imports count as start-up
    except Exception as error:
        print(ascii(error), file=replies, flush=True)
        return
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        expressions, seconds = json.loads(line)
        # This watchdog needs no interpreter lock, and works even if the parent has been killed.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            verdict = _judge(library, expressions)
        except Exception:  # whatever sympy cannot work out is not known to be equal
            verdict = False
        faulthandler.cancel_dump_traceback_later()
        print(verdict, file=replies, flush=True)


if __name__ == "__main__":
    main()
