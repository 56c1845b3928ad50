"""A module a library, with every patch to it and every use of its private names."""
