"""The mathematics: pure Array API functions that import nothing from the rest of xpnet."""
