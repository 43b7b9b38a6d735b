"""Users' own models, adapted so that they can be cut, stacked and attacked."""
