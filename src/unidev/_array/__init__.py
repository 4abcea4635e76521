"""`UniArray`, and how operations on it reach a backend in the right order.

`array` is imported first: the other modules need the class, and its methods need them.
"""

from unidev._array import array as array
