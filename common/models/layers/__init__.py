"""The parts of a decoder layer. Each computes its column's part, and sums over the columns."""
