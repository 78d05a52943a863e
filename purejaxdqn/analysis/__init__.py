"""Comparisons of finished runs and external scores: rankings, tables and the HTML report."""
