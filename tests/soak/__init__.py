"""Runs every kind of lane at once under faults, and checks that nothing is lost or repeated."""
