"""Says what tokens and replicas cost, in US dollars.

Start with `price_reply` in `charging`, the one function that prices a reply.

    price_lists   the prices of one model, which are the user's own or a provider's
    charging      prices a reply, and spreads fixed costs over a run's requests
    monthly       the one monthly bill, with the volume at which hosting and tokens break even
    invoice       compares a run with what a provider billed
    settings      the flags for prices and for the bill
"""
