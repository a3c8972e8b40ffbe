"""The way of each chunk, by a linear program whose optimum is the bound."""
