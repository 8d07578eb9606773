"""Reading a model: its arguments, its sites, its independent units, and what is refused."""
