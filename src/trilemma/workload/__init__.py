"""What is sent and when: arrivals, lengths and prompts. Seeded, with no clock inside."""
