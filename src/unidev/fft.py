"""The Array API's Fourier transforms."""

from unidev._functions.fft import *  # noqa: F403
from unidev._functions.fft import __all__ as __all__
