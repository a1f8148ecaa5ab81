"""Keeps code from writing a whole model of made-up values to disk. A small one is really saved."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import errors, imports
from ..jax_patches import patch, values
from ..jax_patches.abstract_array import AbstractArray
from ..protocol import Place

_skipped: list[Place | None] = []


def install() -> None:
    np.save = _sparse(np.save)
    patch("jax.numpy", "save", np.save)
    imports.once_imported("orbax.checkpoint", _patch_orbax)


def skipped_at() -> list[Place | None]:
    return list(_skipped)


def _is_costly(tree: Any, depth: int = 3) -> bool:
    """Orbax's arguments are no pytrees, and hold the state as `item`, or by name."""
    total = 0
    for leaf in jax.tree_util.tree_leaves(tree):
        if isinstance(leaf, AbstractArray):
            total += leaf.nbytes
            if total > values.CHEAP or not leaf.lazy_value.is_cheap:
                return True
        elif depth and type(leaf).__module__.startswith("orbax."):
            fields = list(getattr(leaf, "__dict__", {}).values())
            if _is_costly(fields, depth - 1):
                return True
    return False


def _record() -> None:
    place = errors.user_line()
    if place not in _skipped:
        _skipped.append(place)


def _patch_orbax(orbax: Any) -> None:
    def unless_costly(save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def save_or_skip(self: Any, *arguments: Any, **options: Any) -> Any:
            if not _is_costly((arguments, options)):
                return save(self, *arguments, **options)
            _record()
            return True

        return save_or_skip

    for name in ("CheckpointManager", "Checkpointer", "AsyncCheckpointer"):
        saver = getattr(orbax, name)
        saver.save = unless_costly(saver.save)


def _sparse(save: Callable[..., None]) -> Callable[..., None]:
    """Leaves a hole in the file, which takes no room and reads back as zeros."""

    @functools.wraps(save)
    def save_or_seek(file: Any, arr: Any, *arguments: Any, **options: Any) -> None:
        if not isinstance(arr, AbstractArray) or not _is_costly(arr):
            save(file, arr, *arguments, **options)
        elif not hasattr(file, "write"):
            with open(os.fspath(file).removesuffix(".npy") + ".npy", "wb") as opened:
                save_or_seek(opened, arr)
        else:
            _record()
            like = np.broadcast_to(np.zeros((), arr.dtype), arr.shape)
            np.lib.format.write_array_header_1_0(
                file, np.lib.format.header_data_from_array_1_0(like)
            )
            file.seek(arr.nbytes - 1, os.SEEK_CUR)
            file.write(b"\0")

    return save_or_seek
