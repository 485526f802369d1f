"""Which other packages are installed. None is imported to find out."""

from importlib import metadata

OPTIONAL_PACKAGES = ("triton", "transformers", "flash-attn", "flash-attn-3", "flash-attn-4")


def versions_of(*packages: str) -> dict[str, str]:
    found = {package: next(iter(metadata.distributions(name=package)), None) for package in packages}
    return {package: each.version for package, each in found.items() if each}
