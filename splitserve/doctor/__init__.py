"""`splitserve doctor`: what a machine or a fleet runs on, and how its workers reach each other."""
