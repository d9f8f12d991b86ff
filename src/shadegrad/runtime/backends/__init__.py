"""One module or package per driver interface. A backend knows no op."""
