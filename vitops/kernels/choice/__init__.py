"""Which backend gets a call: the registry, the plugins that add to it, measurements, and the reasons."""
