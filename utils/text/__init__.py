"""Reading text files and tables, and downloading them."""
