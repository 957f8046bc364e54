"""An index of documents, and the search over it.

`indexing.py` is the command `index`: it reads files through `documents.py`, and writes the format that `storage.py`
defines. `search.py` searches an index, for `index --search` and for an assistant's retrieval plugin.
"""
