"""The base of objects that own a handle of the C API."""

from typing import Any, NoReturn, TypeVar

_Self = TypeVar("_Self", bound="Resource")


class Resource:
    # The handle is freed with its last reference, which a call in another thread may hold. The
    # extension refuses None.
    _handle: Any = None

    @property
    def closed(self) -> bool:
        return self._handle is None

    def close(self) -> None:
        """Releases the object once no call uses it. Closing it again does nothing."""
        self._handle = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")
