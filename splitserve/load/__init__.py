"""Loads to put on a server or a simulated fleet, and the latencies that they see."""
