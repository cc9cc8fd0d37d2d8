"""Which rows make which microbatch."""
