"""Checks on a user's subclass of a specification class.

A specification is only data: the kernels and model files know nothing but jaxjm's own classes and
their fields. A subclass may set defaults and validate them, and then acts as its parent.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from jaxjm.errors import InputError, ModelError, listing


def get_library_class(cls: type) -> Any:
    """Return the nearest of jaxjm's own classes among `cls` and its ancestors."""
    return next(filter(_is_library_class, cls.__mro__))


def reject_ignored_attributes(cls: type, error_type: type[InputError]) -> None:
    """Raise `error_type` if `cls` has a field, method or second parent that jaxjm would ignore."""
    parent = get_library_class(cls)
    names = [x.__name__ for x in _get_added_classes(cls, parent) if _is_library_class(x)]
    for name, value in _get_added_attributes(cls, parent):
        is_helper = name.startswith("_") or isinstance(value, classmethod | staticmethod)
        if hasattr(parent, name) or not is_helper or name == "__call__":
            names.append(name)
    if names:
        raise error_type(
            f"{cls.__name__} adds {listing(dict.fromkeys(names))} to {parent.__name__}, which "
            f"jaxjm would ignore. Leave that out, or pass it as an argument if it is a field. "
            "A subclass can only redeclare its parent's fields, with other defaults."
        )


def reject_unsaved_attributes(cls: Any, saved_class: Any) -> None:
    """Raise a `ModelError` if `cls` adds a field to `saved_class`, or overrides its attributes."""
    names = [name for name in cls.__struct_fields__ if name not in saved_class.__struct_fields__]
    attributes = _get_added_attributes(cls, get_library_class(cls))
    names += (name for name, _ in attributes if name in dir(saved_class))
    if names:
        raise ModelError(
            f"{cls.__name__} adds or overrides {listing(names)}, which a model file cannot hold. "
            "Leave that out: a subclass can change the defaults of fields, and add methods."
        )


def _is_library_class(cls: type) -> bool:
    return cls.__module__.startswith("jaxjm.")


def _get_added_classes(cls: type, parent: type) -> list[type]:
    return [ancestor for ancestor in cls.__mro__ if ancestor not in parent.__mro__]


def _get_added_attributes(cls: type, parent: type) -> Iterator[tuple[str, Any]]:
    """Yield what the user's classes define, except special methods and new defaults of fields."""
    for ancestor in (x for x in _get_added_classes(cls, parent) if not _is_library_class(x)):
        namespace = vars(ancestor)
        # A dataclass keeps its defaults as attributes, and none for a field without one.
        fields = inspect.get_annotations(ancestor) if "__dataclass_fields__" in namespace else {}
        for name, value in (fields | dict(namespace)).items():
            is_special = name.startswith("__") and name != "__call__"
            if not is_special and not (name in fields and hasattr(parent, name)):
                yield name, value
