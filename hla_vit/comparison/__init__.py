"""Finished runs as one table, with a test of each difference. It needs no model, pack or plug-in."""
