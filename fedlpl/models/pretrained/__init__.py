"""Pretrained language models, which need the extra `text`."""
