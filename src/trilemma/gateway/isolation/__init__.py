"""Keeps tenants apart on backends where they share one account: prefix-cache salts, and ids of stored things."""
