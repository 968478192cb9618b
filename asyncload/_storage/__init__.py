"""Reading and listing, behind one interface."""
