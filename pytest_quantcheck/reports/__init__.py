"""The result record as a closing table, Markdown and HTML."""
