"""Started by path, since shardctl need not be installed in the user's environment."""

import importlib
import importlib.util
import os
import sys

# Under a private name, and off sys.path, so that no module here hides one of the user's.
_PACKAGE = "_shardctl_probe"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PYTHON_3_10 = 0x030A0000


def _reset_search_path() -> None:
    """Puts the working folder on the path in place of this one, which has a `maxtext` too."""
    own_folder = os.path.realpath(_FOLDER)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != own_folder]
    try:
        working_folder = os.getcwd()
    except OSError:  # it has been deleted
        return
    sys.path.insert(0, working_folder)


def _register_package() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(_FOLDER, "__init__.py"))
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)


def main() -> None:
    _reset_search_path()
    _register_package()
    importlib.import_module(_PACKAGE + ".serve").serve()


if __name__ == "__main__":
    if sys.hexversion < _PYTHON_3_10:
        sys.exit("live code needs Python 3.10 or later, and this is " + sys.version.split()[0])
    main()
