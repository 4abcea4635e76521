"""Copying and pickling."""


class Storage:
    __slots__ = ()
