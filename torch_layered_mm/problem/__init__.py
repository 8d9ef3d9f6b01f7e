"""A product's sizes, layouts and line sizes. It may import `call`."""
