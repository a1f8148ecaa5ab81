"""Reading and writing: encodings, documents with line numbers, limits and atomic writes."""
