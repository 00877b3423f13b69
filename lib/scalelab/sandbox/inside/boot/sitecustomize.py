"""Python imports this before anything else in every process of a script, because its folder leads PYTHONPATH."""

import os
import sys
from importlib import machinery, util
from pathlib import Path


class _TooOld:
    """An older Python may run some tool, but not the training."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            sys.exit("scalelab needs Python 3.10 or later in the script, and this is " + sys.version.split()[0] + ".")


def _boot() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _TooOld())
    elif "SCALELAB_SANDBOX" in os.environ:
        try:
            # By its file: on the path, the folder above it may be site-packages, and would hide the standard library.
            spec = util.spec_from_file_location("scalelab", here.parents[2] / "__init__.py")
            assert spec and spec.loader
            sys.modules["scalelab"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["scalelab"])
            from scalelab.sandbox.inside.install import install

            install(os.environ["SCALELAB_SANDBOX"])
        except BaseException:  # Python would carry on, and the script would run with its checkpoints unguarded
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    if (own := machinery.PathFinder.find_spec("sitecustomize")) and own.loader:  # the one that this file hides
        own.loader.exec_module(util.module_from_spec(own))


_boot()
