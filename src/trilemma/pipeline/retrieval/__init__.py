"""An index of documents, and the search over it."""
