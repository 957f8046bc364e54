"""The request record and the run folder, where every part of the product meets."""
