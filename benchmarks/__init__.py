"""Run each as a module of this package, such as `python -m benchmarks.cpu`."""
