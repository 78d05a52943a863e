"""Checks of the statistics, environments and fault tolerance that are too slow for the tests."""
