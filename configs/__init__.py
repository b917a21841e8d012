"""The Hydra configs. Another project reaches them with `hydra.searchpath=[pkg://datamodules.configs]`."""
