"""The Array API's linear algebra extension."""

from unidev._functions.linalg import *  # noqa: F403
from unidev._functions.linalg import __all__ as __all__
