"""A model repo as objects: its baseline, quants and corpora, each read on first use."""
