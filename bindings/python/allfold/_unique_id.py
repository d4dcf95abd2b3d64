"""The value by which ranks find and trust each other."""

from allfold import _allfold as c
from allfold._errors import InvalidArgumentError


class UniqueId:
    """128 bytes to pass to each rank by any means. They hold a secret, and no resource."""

    def __init__(self, raw: bytes | bytearray | memoryview) -> None:
        self._raw = memoryview(raw).tobytes()
        if len(self._raw) != c.ALLFOLD_UNIQUE_ID_SIZE:
            raise InvalidArgumentError(
                f"a unique ID has {c.ALLFOLD_UNIQUE_ID_SIZE} bytes, not {len(self._raw)}"
            )

    @classmethod
    def new(cls, address: str | None = None) -> "UniqueId":
        """Makes an ID for one machine or, given where rank 0 will listen, for several."""
        return cls(c.allfold_unique_id_generate(address))

    @classmethod
    def fromhex(cls, text: str) -> "UniqueId":
        try:
            raw = bytes.fromhex(text)
        except ValueError as error:
            raise InvalidArgumentError(f"the text is not a unique ID: {error}") from None
        return cls(raw)

    def hex(self) -> str:
        """The text form, which the other languages share."""
        return self._raw.hex()

    def __bytes__(self) -> bytes:
        return self._raw

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UniqueId) and self._raw == other._raw

    def __hash__(self) -> int:
        return hash(self._raw)

    def __reduce__(self) -> tuple[type["UniqueId"], tuple[bytes]]:
        return type(self), (self._raw,)
