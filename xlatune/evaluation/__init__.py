"""The base model beside the tuned one: `xlatune eval` and `xlatune chat`."""
