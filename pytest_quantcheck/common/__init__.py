"""What every layer shares: errors, the metric table, the result record and small helpers."""
