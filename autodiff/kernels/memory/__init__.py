"""Where large arrays get their memory."""
