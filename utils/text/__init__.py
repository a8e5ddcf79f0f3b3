"""Reading text files and tables, downloading them, and training tokenizers."""
