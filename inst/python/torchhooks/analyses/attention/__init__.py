"""What a transformer attends to, and where its parts are."""
