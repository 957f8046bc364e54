"""TEMPORARY: keeps callers of the old report API working until they use the document model."""
