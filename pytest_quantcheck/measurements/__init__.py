"""The computations, as plain functions. Those that take a model run in a child process."""
