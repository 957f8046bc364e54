"""Says what tokens and replicas cost, in US dollars.

Start with `charging.py`, the one function that prices a reply. It applies a price list from `price_lists.py`, which is
the user's own or a provider's. `monthly.py` turns costs into a month's bill, and `invoice.py` compares a run with what
a provider billed.
"""
