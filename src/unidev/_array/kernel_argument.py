"""What kernel compilers ask of an argument."""


class KernelArgument:
    __slots__ = ()
