"""Calling a function of one framework from another."""

from unidev._bridge.decorator import runs_on

__all__ = ["runs_on"]
