"""What the user's files say: settings, model files and corpora."""
