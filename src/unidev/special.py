"""Special functions under SciPy's names, on the backends that have them natively."""

from unidev._functions.special import *  # noqa: F403
from unidev._functions.special import __all__ as __all__
