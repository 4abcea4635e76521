"""Lets `torch.compile` trace code that uses `UniArray`."""

from unidev._imports import after_import


def _install() -> None:
    from unidev._integrations import torch_stand_ins

    torch_stand_ins.install()


# `torch.compile` imports its tracer, which takes seconds, so a program that never compiles pays nothing.
after_import("torch._dynamo", _install)
