"""The nouns that every part shares: signatures, op families, cards, runs and caveats."""
