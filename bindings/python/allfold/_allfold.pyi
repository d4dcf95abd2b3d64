# The extension module that SWIG makes from allfold.h and typemaps.i.
from typing import Any

def __getattr__(name: str) -> Any: ...
