"""Results as people read them. `delivery.py` turns one into blocks, and has them drawn."""
