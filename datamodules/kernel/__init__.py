"""The compiled work on pixels. It knows nothing of torchvision or of files."""
