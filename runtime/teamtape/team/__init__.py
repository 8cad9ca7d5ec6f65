"""What users hold: teams, and all that agents share with them."""
