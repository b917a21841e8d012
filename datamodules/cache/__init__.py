"""Decoded pixels, kept for later epochs."""
