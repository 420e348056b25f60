"""Runs a step on the device: its inputs, captured programs, readout and profile.

It uses `scheduler` and below.
"""
