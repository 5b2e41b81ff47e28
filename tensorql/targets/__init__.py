"""A target format has rules of its own, which say what a conversion into it must hold."""
