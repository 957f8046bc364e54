"""Users' files as people save them: text, delimited rows, JSON, numbers and dates."""
