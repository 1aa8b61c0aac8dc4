"""Arrays on a GPU, and the libraries whose streams and allocators serve them."""
