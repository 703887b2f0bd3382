"""From what a user typed to objects: `.env`, `module:attr` and `file.py:attr`."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from sureloop.errors import SureloopError, UsageError

_from_env_file: set[str] = set()


def read_env() -> None:
    """Read this folder's `.env`, in place of any other's. A variable set in the shell stays."""
    while _from_env_file:  # One project's key must not go to another's address.
        os.environ.pop(_from_env_file.pop(), None)
    if os.path.isfile(".env"):
        from dotenv import load_dotenv

        before = set(os.environ)
        try:
            load_dotenv(".env", encoding="utf-8-sig")
        except OSError as error:
            raise UsageError(f"Cannot read .env: {error.strerror}.") from None
        except ValueError:
            raise UsageError("Cannot read .env. Save it as UTF-8 text.") from None
        _from_env_file.update(os.environ.keys() - before)


def load_object(spec: str, default: str) -> Any:
    """What `module:attr` or `file.py:attr` names. Without `:attr`, the attribute is `default`."""
    place, attr = spec.rsplit(":", 1) if ":" in spec else (spec, default)
    found: Any = _import(place)
    for name in attr.split("."):
        if not hasattr(found, name):
            kinds = [n for n, v in vars(found).items() if type(v).__name__.lower() == default]
            mend = f"Try {place}:{kinds[0]}." if kinds else f"Name the {default} after the colon."
            raise UsageError(f"{place} has no {attr!r}. {mend}")
        found = getattr(found, name)
    return found


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"There is no file {place}. Check the path.")
    if not is_file and not all(map(str.isidentifier, place.split("."))):
        raise UsageError(f"{place!r} is no module and no .py file. Check the name.")
    # As with `python FILE` and `python -m`, the user's other modules can be imported.
    for folder in (Path.cwd(), *([Path(place).resolve().parent] if is_file else [])):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may carry JSON.
            return _run_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if os.environ.get("SURELOOP_DEBUG"):
            raise
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {place}. Check the name and the folder."
            ) from None
        raise UsageError(f"Cannot load {place}: {_explain(error)}") from None


def _run_file(path: Path) -> ModuleType:
    name = path.stem
    if (known := sys.modules.get(name)) and getattr(known, "__file__", None) == str(path):
        return known
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explain(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    libraries = (str(Path(__file__).parents[1]), sys.prefix + "/lib", sys.base_prefix + "/lib", "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    kind = "" if isinstance(error, SureloopError) else f"{type(error).__name__}: "
    return f"{kind}{error}{where}"
