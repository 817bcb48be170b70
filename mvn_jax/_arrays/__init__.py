"""Users' arrays, lists and frames as plain numbers, and the matching of their labels."""
