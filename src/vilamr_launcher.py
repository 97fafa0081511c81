"""The entry point of the `vilamr` command. It is outside the package so that it runs before the package's import."""

import importlib
import sys


def main() -> None:
    # Registering the Auto classes imports torch, which takes seconds, and many commands load no model. So the package's
    # own imports are made lazy here. Loading a model or a user's function imports the registration.
    usual_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    importlib.import_module("transformers_vilamr")
    sys.set_lazy_imports(usual_mode)
    importlib.import_module("transformers_vilamr.cli").main()
