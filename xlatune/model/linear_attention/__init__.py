"""The recurrent layers and convolutions of hybrid models."""
