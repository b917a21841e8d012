"""From images and conversations to what a vision-language model takes: tokens, labels and packs."""
