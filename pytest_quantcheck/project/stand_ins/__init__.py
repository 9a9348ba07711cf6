"""Baselines that are not GGUF models: exported references and checkpoints."""
