"""Settings: studies, specs and plug-ins. Light to import, so a bad flag is answered at once."""
