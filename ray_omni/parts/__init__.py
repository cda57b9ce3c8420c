"""The three kinds of part (listener, thinker and voice), and the families that are built from them."""
