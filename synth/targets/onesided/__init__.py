"""One-sided programs, in which ranks read and write each other's memory. They belong to no runtime."""
