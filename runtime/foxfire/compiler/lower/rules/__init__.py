"""The lowerings that need only views and formulas, and so suit any backend. Importing the package registers them."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
