"""Run our statements on a connection of the user's, whichever library it comes from."""
