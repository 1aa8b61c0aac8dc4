"""Adapters for other libraries' arrays. Each is imported only when its library is used."""
