"""Lazy, cached measurements of one quant: what the fixtures give and the assertions take."""
