"""How many workers a load needs, found by simulating them."""
