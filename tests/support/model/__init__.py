"""Random programs over unidev's public API, checked against NumPy on simulated GPUs or on a real one."""
