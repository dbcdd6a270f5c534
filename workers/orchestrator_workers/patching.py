"""Changes an attribute for the length of a block. This is how we alter a model without keeping it altered."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override(target: Any, name: str, value: Any) -> Iterator[None]:
    inherited = name not in vars(target) and hasattr(type(target), name)
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        if not inherited:
            setattr(target, name, before)
        elif name in vars(target):
            delattr(target, name)
