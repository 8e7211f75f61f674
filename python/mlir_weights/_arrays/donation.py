"""Markers that transfer ownership of arrays, so that each is freed right after its use.

A source is dropped, never overwritten: other references to it stay valid.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any


def _create_consumed_error(subject: str) -> ValueError:
    return ValueError(
        f"{subject} was donated and has been consumed. Use the result of the call that took it."
    )


class Donation:
    """One donated array, in the slot `key` of its donor."""

    def __init__(self, donor: DonatedDict | DonatedList, key: Any, subject: str) -> None:
        self._donor, self._key, self._subject = donor, key, subject

    def peek(self) -> object:
        if self._key in self._donor.consumed_keys:
            raise _create_consumed_error(self._subject)
        return self._donor.container[self._key]

    def consume(self) -> None:
        if self._key not in self._donor.consumed_keys:
            if isinstance(inner := self.peek(), Donation):
                inner.consume()
            self._donor.consumed_keys.add(self._key)
            self._donor.remove(self._key)

    def split(self) -> Any:
        """Return the donated value, a nested container, with each of its arrays donated."""
        value = self.peek()
        return donatable(value) if isinstance(value, MutableMapping | list) else value

    def restore(self, tensor: object) -> None:
        """Store the converted `tensor` in the array's slot, after a call failed partway."""
        self._donor.consumed_keys.discard(self._key)
        self._donor.put(self._key, tensor)


class DonatedDict(Mapping[Any, Donation]):
    """A dict from which each entry is removed when it is consumed."""

    def __init__(self, container: MutableMapping[Any, Any]) -> None:
        self.container = container
        self.consumed_keys: set[Any] = set()

    def __getitem__(self, key: Any) -> Donation:
        if key not in self.container and key not in self.consumed_keys:
            raise KeyError(key)
        return Donation(self, key, repr(key))

    def __iter__(self) -> Iterator[Any]:
        if self.consumed_keys and not self.container:
            raise _create_consumed_error("this dict")
        return iter(list(self.container))

    def __len__(self) -> int:
        return len(self.container)

    def remove(self, key: Any) -> None:
        del self.container[key]

    def put(self, key: Any, value: object) -> None:
        self.container[key] = value


class DonatedList(Sequence[Donation]):
    """A list whose consumed items are set to None. It is cleared after the last one."""

    def __init__(self, container: list[Any]) -> None:
        self.container = container
        self.consumed_keys: set[Any] = set()
        self._length = len(container)

    def __getitem__(self, index: Any) -> Any:
        selected = range(self._length)[index]
        if isinstance(selected, range):
            return [self[i] for i in selected]
        return Donation(self, selected, f"item {selected}")

    def __len__(self) -> int:
        return self._length

    def remove(self, index: int) -> None:
        self.container[index] = None
        if len(self.consumed_keys) == self._length:
            self.container.clear()

    def put(self, index: int, value: object) -> None:
        self.container += [None] * (self._length - len(self.container))
        self.container[index] = value


def donatable(array_or_container: Any) -> Any:
    """Mark an array, or each array of a dict or list, for release after its use.

    Args:
        array_or_container: An array, or a dict or list of arrays, which is emptied as it is used.

    Returns:
        A marker to pass instead. Indexing a container's marker gives an item's marker.

    Raises:
        TypeError: The container is immutable.
    """
    source = array_or_container
    if isinstance(source, Donation | DonatedDict | DonatedList):
        return source
    if isinstance(source, MutableMapping):
        return DonatedDict(source)
    if isinstance(source, list):
        return DonatedList(source)
    if isinstance(source, Mapping | tuple):
        raise TypeError(f"a {type(source).__name__} cannot be emptied. Donate a dict or a list.")
    return Donation(DonatedList([source]), 0, "this array")
