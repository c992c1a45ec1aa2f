"""The server that `e2b-code-interpreter` calls, and the Jupyter kernels behind it."""
