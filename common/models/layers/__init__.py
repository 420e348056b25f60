"""The parts of a decoder layer. Each computes its column's part, and gives the whole output."""
