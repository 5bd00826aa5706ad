"""Python runs this at start-up under `stoker run`. It installs stoker when torch is imported.

No sooner, because scripts set variables such as OMP_NUM_THREADS before they import torch. Any
interpreter that the script starts runs it, whatever its version, and stoker may not be there.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import importlib.util
import os
import sys

_WATCHED = ("torch", "stoker")


class _AfterImport:
    """An import hook that installs stoker when the outermost import of torch or stoker ends."""

    def __init__(self, settings):
        self._settings = settings
        self._waiting = True

    def find_spec(self, name, path=None, target=None):
        if name not in _WATCHED or not self._waiting:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.origin is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader):
        execute = loader.exec_module

        def exec_module(module):
            if not self._waiting or module.__name__ not in _WATCHED:
                return execute(module)
            self._waiting = False
            try:
                execute(module)
            except BaseException:
                self._waiting = True
                raise
            self._activate()

        loader.exec_module = exec_module

    def _activate(self):
        import json

        settings = json.loads(self._settings)
        if settings["python"] == sys.executable or importlib.util.find_spec("stoker"):
            from stoker.cli.activation import activate

            activate(settings)


def _run_the_one_that_this_hides():
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    if "STOKER_RUN" in os.environ:
        sys.meta_path.insert(0, _AfterImport(os.environ["STOKER_RUN"]))
    _run_the_one_that_this_hides()
