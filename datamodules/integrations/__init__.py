"""Loaders for training loops other than Lightning's. Each file needs the library that it is named after."""
