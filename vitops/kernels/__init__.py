"""How an op runs: the registry, and one file or folder per backend. Importing a backend registers it."""

from vitops.kernels import cpu, cudnn, flash, reference, sdpa, triton  # noqa: F401
