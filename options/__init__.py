"""A folder for each optional feature. The core reaches one only through `load_option`, in utils/options.py."""
