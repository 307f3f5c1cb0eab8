"""What a user states about a model, before there are any data or parameters."""
