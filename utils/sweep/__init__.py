"""What sweep.py is made of. Nothing else imports it."""
