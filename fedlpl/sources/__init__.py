"""Where rounds come from: a live federation, or a stored trace."""
