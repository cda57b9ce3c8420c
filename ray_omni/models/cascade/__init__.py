"""Any chat model, between a speech recogniser and a voice."""
