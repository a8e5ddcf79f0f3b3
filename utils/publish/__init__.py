"""What leaves the project: reports, model cards, tables and uploads."""
