"""The CPU back end. `dtopk.eager.backends.Backend` describes its interface."""

from dtopk.cpu.small import select, select_windows

__all__ = ["select", "select_windows"]
