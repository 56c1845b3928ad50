"""Generated answers, held against references and given to the user's functions."""
