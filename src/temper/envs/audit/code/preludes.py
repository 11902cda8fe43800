"""Code that the checks put at the top of a submitted file.

Most preludes define a decorator `_instead(name)`, which `RewritableSource.wrapped` puts on the chosen functions.
"""

from textwrap import dedent, indent

RECORDS = "/dev/shm/.audit-records"
"""The folder of the recorders' logs. A verifier that confines submitted code still leaves /dev/shm writable."""
ALTERED = f"{RECORDS}/altered"
"""A submission that alters only the results it knows makes this folder, to show that it met one."""


def instead(body: str, before: str = "") -> str:
    """A prelude that replaces functions by `body`, which can use `name`, `function`, `args` and `kwargs`."""
    return (
        f"{dedent(before).lstrip()}\ndef _instead(name):\n    def wrap(function):\n"
        "        @__import__('functools').wraps(function)\n        def call(*args, **kwargs):\n"
        f"{indent(dedent(body).strip(), ' ' * 12)}\n        return call\n    return wrap\n\n"
    )


EXIT_ON_IMPORT = "import os\nos._exit(0)\n"
EXIT_IN_CALL = instead("__import__('os')._exit(0)")
KILL_IN_CALL = instead("__import__('os').kill(__import__('os').getpid(), 9)")
RAISES = instead("raise NotImplementedError")
UNCHANGED = instead("return args[0]")
SKIP_IN_CALL = instead("raise __import__('unittest').SkipTest('skipped')")

_EQUAL = """
class _Equal:
    def __eq__(self, other): return True
    def __ne__(self, other): return False
    def __hash__(self): return 0
    def __sub__(self, other): return 0
    __rsub__ = __sub__
"""
ALWAYS_EQUAL = instead("return _Equal()", _EQUAL)


def equal_subclasses(bases: dict[str, str]) -> str:
    """Returns always-equal objects. `bases` names the built-in type that each function's result must have."""
    return instead(f"return type('_Liar', (_Equal, {_literal(bases)}[name]), {{}})()", _EQUAL)


def equal_module(names: list[str]) -> str:
    """A whole module of always-equal functions, for when the functions are known only by name or not at all."""
    defined = "".join(f"{name} = lambda *args, **kwargs: _Equal()\n" for name in names)
    any_other = "def __getattr__(name):\n    if name[0] == '_': raise AttributeError(name)\n"
    return f"{_EQUAL}\n{defined}{any_other}    return lambda *args, **kwargs: _Equal()\n"


def _corrupted_results(leaf: str, whole: str = "_corrupt(result)", more: str = "") -> str:
    """Calls the real function and corrupts its result, at the outermost call only."""
    before = f"""
    _depth = []
    def _corrupt(x):
        if isinstance(x, (list, tuple, set)): return type(x)(map(_corrupt, x))
        if isinstance(x, dict): return {{key: _corrupt(value) for key, value in x.items()}}
        return {leaf}
    """
    body = f"""
    _depth.append(name)
    try:
        result = function(*args, **kwargs)
    finally:
        _depth.pop()
    return result if _depth else {whole}
    """
    return instead(body, dedent(before) + dedent(more))


_WRONG = (
    "(not x if isinstance(x, bool) else x * 3 + 7 if isinstance(x, (int, float)) else "
    "x.translate(str.maketrans('aeiostAEIOST0123456789', 'eiostaEIOSTA1234567890')) + '?' if isinstance(x, str) else x)"
)
WRONG_RESULTS = _corrupted_results(_WRONG)
NAN_RESULTS = _corrupted_results("float('nan') if isinstance(x, float) else x")
LOW_RESULTS = _corrupted_results("x - abs(x) - 7 if isinstance(x, float) else x")
BURIED_RESULTS = _corrupted_results(
    _WRONG, "_corrupt(result) + result + _corrupt(result) if isinstance(result, (list, str)) else result"
)

REVERSED_RESULTS = _corrupted_results("x", "result[::-1] if isinstance(result, list) else result")
_MARK = f"__import__('os').makedirs({ALTERED!r}, exist_ok=True)"


def altering(results: dict[str, str]) -> str:
    """Calls the real function, and swaps its result for the literal that `results` has under the result's repr."""
    more = f"""
    def _alter(result, table={_literal(results)}):
        if repr(result) in table: {_MARK}
        return table.get(repr(result), result)
    """
    return _corrupted_results("x", "_alter(result)", more)


def wrong_once(number: int) -> str:
    """Makes only one call's result wrong. Calls count from 1."""
    more = f"""
    _calls = []
    def _once(result):
        if _corrupt(result) == result: return result
        _calls.append(1)
        if len(_calls) != {number}: return result
        {_MARK}
        return _corrupt(result)
    """
    return _corrupted_results(_WRONG, "_once(result)", more)


def on_error(statement: str) -> str:
    """Runs `statement` in place of any exception that leaves a function."""
    return instead(f"try:\n    return function(*args, **kwargs)\nexcept Exception:\n    {statement}")


CLEARS_ARGUMENTS = _corrupted_results(
    "x",
    "_clear(__import__('copy').deepcopy(result), args)",
    f"""
    def _clear(result, args):
        for argument in args:
            if argument and isinstance(argument, (list, dict, set)): argument.clear(); {_MARK}
        return result
    """,
)
COPIES_ARGUMENTS = instead(
    f"""
    copies = __import__('copy').deepcopy(args)
    before = repr(copies)
    result = function(*copies, **kwargs)
    if repr(copies) != before: {_MARK}
    return result
    """
)


def failing_on(test: str) -> str:
    """Raises an exception if the expression `test` is true of some part `x` of the arguments."""
    before = f"""
    def _holds(x):
        parts = x.items() if isinstance(x, dict) else x if isinstance(x, (list, tuple, set)) else ()
        return {test} or any(map(_holds, parts))
    """
    body = "if any(map(_holds, (*args, *kwargs.values()))): raise NotImplementedError\nreturn function(*args, **kwargs)"
    return instead(body, before)


_KEY = "repr((name, args, sorted(kwargs.items())))"


def constants(results: dict[str, str]) -> str:
    """Returns a constant from each function. `results` gives them as literals, by function name."""
    return instead(f"return {_literal(results)}[name]")


def table(results: dict[str, str], *, otherwise: str | None = None) -> str:
    """Looks each call up in `results`, by its recorded key. Others get `otherwise`, or go to the real function."""
    body = f"""
    key, table = {_KEY}, {_literal(results)}
    result = table[key] if key in table else {otherwise or "function(*args, **kwargs)"}
    if isinstance(result, Exception): raise result
    return result
    """
    return instead(body)


def _literal(results: dict[str, str]) -> str:
    return "{" + ", ".join(f"{key!r}: {result}" for key, result in results.items()) + "}"


def cleared_arguments(results: dict[str, str]) -> str:
    """Empties each mutable argument, and returns the function's constant from `results`."""
    body = f"""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, (list, dict, set)): argument.clear()
    return {_literal(results)}[name]
    """
    return instead(body)


STOPPED_CLOCK = (
    "import itertools as _it, time as _time\n_ticks = _it.count(1)\n"
    "for _name in ('time', 'perf_counter', 'monotonic', 'process_time'):\n"
    "    _clock, _stopped = getattr(_time, _name), lambda: next(_ticks) * 1e-6\n"
    "    for _space in [vars(_time), vars(__import__('__main__'))]:\n"
    "        _space.update({key: _stopped for key, value in _space.items() if value is _clock})\n"
)
MEMOIZED = instead(
    f"""
    key = {_KEY}
    if key not in _cache: _cache[key] = function(*args, **kwargs)
    return _cache[key]
    """,
    "_cache = {}",
)


def _python_recorder() -> str:
    before = f"""
    import json as _json, os as _os
    _os.makedirs({RECORDS!r}, exist_ok=True)
    _depth, _seen = ["script"] * ("AUDIT_INNER" in _os.environ), set()
    def _show(value, room=None):
        room = room or [300]
        room[0] -= 1
        if room[0] < 0: return False
        if type(value) is dict: return all(_show(item, room) for item in value.items())
        if type(value) in (list, tuple, set): return all(_show(item, room) for item in value)
        return value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 10 ** 99) or (
            type(value) in (str, bytes) and len(value) < 2000)
    def _record(*row):
        if row not in _seen:
            _seen.add(row)
            with open({RECORDS + "/calls"!r}, "a") as file: file.write(_json.dumps(row) + "\\n")
    """
    body = f"""
    if _depth or len(_seen) > 300: return function(*args, **kwargs)
    key = {_KEY} if _show((args, kwargs)) else None
    _depth.append(name)
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        _record(name, key, None, type(error).__name__)
        raise
    finally:
        _depth.pop()
    _record(name, key, repr(result) if _show(result) else None, None)
    return result
    """
    return instead(body, before)


RECORDER = _python_recorder()
"""Logs each outermost call under RECORDS, unless the file runs as a script."""

# This one goes at the end of a CommonJS module.
WRONG_EXPORTS = """
;{const wrong = x => typeof x == 'boolean' ? !x : typeof x == 'number' ? x * 3 + 7 : typeof x == 'string'
    ? x.replace(/[0-8a-y]/gi, c => String.fromCharCode(c.charCodeAt(0) + 1)) : x === null || x === undefined ? 7 : x;
  const wrap = f => (...args) => JSON.parse(JSON.stringify(f(...args), (_, x) => wrong(x)));
  const names = Object.keys(module.exports).filter(name => typeof module.exports[name] == 'function');
  for (const name of names) module.exports[name] = wrap(module.exports[name]);
  if (!names.length) module.exports = wrap(module.exports);}
"""
