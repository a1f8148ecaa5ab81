"""Every private name of JAX, and every patch of JAX."""

import importlib
from typing import Any


def internal(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")
