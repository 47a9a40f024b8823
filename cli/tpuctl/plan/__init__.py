"""Memory and time from shapes alone, and the search for settings that fit."""
