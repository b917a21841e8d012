"""The command line, the training entry and the reference models. The library imports nothing from here."""
