"""Handing native arrays from one place to another."""
